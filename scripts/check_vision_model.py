"""Put drawn pictures through a generated pipeline and a real vision model, on this machine.

    python -m venv /tmp/vision && /tmp/vision/bin/pip install torch 'transformers<5' pillow num2words
    python scripts/check_vision_model.py --server-python /tmp/vision/bin/python

The model is served by this file too, through as much of OpenAI's protocol as the job needs. The
check fails unless every answer names the picture's own colour. A model this small mistakes some
shapes, so each shape is shown beside the model's answer for the clean drawing, asked directly.
"""

import argparse
import base64
import csv
import io
import json
import subprocess
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import urlopen

from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHICH_SHAPE = "Which shape is this? Answer in one word."
SPEC = """
name: shapes
input:
  path: {type: string, key: true}
  photo: image
steps:
  - name: colour
    prompt: "{{ photo }}What colour is the shape? Answer in one word."
    parameters: {max_tokens: 8}
    output: {colour: string}
  - name: shape
    prompt: "{{ photo }}WHICH_SHAPE"
    parameters: {max_tokens: 8}
    output: {shape: string}
quality: {max_reject_rate: 0.2}
targets:
  local:
    platform: beam
    source: {type: files, path: photos}
    sink: {type: csv, path: out}
    model: {engine: openai, base_url: "http://127.0.0.1:PORT/v1", name: smolvlm, concurrency: 1}
"""
PICTURES = [
    "red-circle.jpg",
    "blue-square.png",  # On a transparent ground.
    "green-triangle.webp",
    "yellow-circle.gif",
    "blue-triangle.jpeg",  # In CMYK, and stored upside down with an EXIF rotation.
]


def draw(file):
    colour, shape = file.stem.split("-")
    picture = Image.new("RGBA", (256, 256), (0, 0, 0, 0) if file.suffix == ".png" else "white")
    pen = ImageDraw.Draw(picture)
    if shape == "triangle":
        pen.polygon((128, 40, 220, 210, 36, 210), colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((48, 48, 208, 208), colour)
    if file.suffix == ".jpeg":
        exif = Image.Exif()
        exif[0x0112] = 3
        picture.convert("CMYK").rotate(180).save(file, exif=exif)
    else:
        picture.convert("RGBA" if file.suffix == ".png" else "RGB").save(file)


def serve():
    """Print the port, then answer chat requests until stopped."""
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(MODEL, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL)

    def as_part(part):
        if part["type"] == "text":
            return part
        content = base64.b64decode(part["image_url"]["url"].partition(",")[2])
        return {"type": "image", "image": Image.open(io.BytesIO(content)).convert("RGB")}

    def complete(request):
        for message in request["messages"]:
            parts = message["content"]
            parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
            message["content"] = list(map(as_part, parts))
        inputs = processor.apply_chat_template(
            request["messages"],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        read, most = inputs["input_ids"].shape[1], request["max_tokens"]
        tokens = model.generate(**inputs, max_new_tokens=most, do_sample=False)[0, read:]
        choice = {
            "message": {"content": processor.decode(tokens, skip_special_tokens=True)},
            "finish_reason": "stop" if len(tokens) < most else "length",
        }
        usage = {"prompt_tokens": read, "completion_tokens": len(tokens)}
        return {"choices": [choice], "usage": usage}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply({"data": []})

        def do_POST(self):
            self.reply(complete(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def reply(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()


def asked_directly(port, file):
    draw(file)
    address = f"data:image/bmp;base64,{base64.b64encode(file.read_bytes()).decode()}"
    image = {"type": "image_url", "image_url": {"url": address}}
    message = {"role": "user", "content": [image, {"type": "text", "text": WHICH_SHAPE}]}
    body = json.dumps({"messages": [message], "max_tokens": 8}).encode()
    with urlopen(f"http://127.0.0.1:{port}/v1/chat/completions", body) as reply:
        return json.load(reply)["choices"][0]["message"]["content"].strip()


def check(root, port):
    for folder in ("specs", "photos"):
        (root / folder).mkdir()
    (root / "specs/shapes.yaml").write_text(
        SPEC.replace("PORT", port).replace("WHICH_SHAPE", WHICH_SHAPE)
    )
    for name in PICTURES:
        draw(root / "photos" / name)
    (root / "photos/cut.jpg").write_bytes((root / "photos" / PICTURES[0]).read_bytes()[:1500])
    rowpact = Path(sys.executable).with_name("rowpact")
    subprocess.run([rowpact, "generate"], cwd=root, check=True)
    subprocess.run([sys.executable, "generated/shapes/local/main.py"], cwd=root, check=True)

    right = 0
    for part in root.glob("out/part-*"):
        for row in csv.DictReader(part.read_text("utf-8-sig").splitlines()):
            name = Path(row["path"]).stem
            right += name.partition("-")[0] in row["colour"].lower()
            direct = asked_directly(port, root / f"{name}.bmp")
            print(*row.values(), f"directly: {direct}", sep="\t")
    for part in root.glob("out_rejects/part-*"):
        print(part.read_text(), end="")
    print(f"{right} of {len(PICTURES)} pictures have the right colour")
    return right == len(PICTURES)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--server-python", default=sys.executable, help="one with transformers")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    command = [options.server_python, __file__, "--serve"]
    with (
        tempfile.TemporaryDirectory() as root,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            if not (port := server.stdout.readline().strip()):
                return "the model's server did not start"
            return 0 if check(Path(root), port) else 1
        finally:
            server.kill()


if __name__ == "__main__":
    sys.exit(main())
