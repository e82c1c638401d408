"""Write small PDF documents, with no library."""

import textwrap
import zlib

FONT = b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>"
PICTURE = b"q 400 0 0 400 72 72 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"  # A page like a scan.


def pdf(*pages, page_keys=b"", catalog_keys=b"", trailer_keys=b"", objects=()):
    """Each page is its text (Latin script, up to 60 lines), or the bytes of its content stream.

    `objects` are numbered from 4.
    """
    first = 4 + len(objects)
    kids = b" ".join(b"%d 0 R" % (first + 2 * n) for n in range(len(pages)))
    bodies = [
        b"<< /Type /Catalog /Pages 2 0 R %s >>" % catalog_keys,
        b"<< /Type /Pages /Kids [%s] /Count %d >>" % (kids, len(pages)),
        FONT,
        *objects,
    ]
    for page in pages:
        bodies.append(
            b"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents %d 0 R "
            b"/Resources << /Font << /F1 3 0 R >> >> %s >>" % (len(bodies) + 2, page_keys)
        )
        bodies.append(stream(page if isinstance(page, bytes) else drawn(page)))
    file, offsets = bytearray(b"%PDF-1.4\n"), []
    for number, body in enumerate(bodies, 1):
        offsets.append(b"%010d 00000 n \n" % len(file))
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    size, start = len(bodies) + 1, len(file)
    file += b"xref\n0 %d\n0000000000 65535 f \n%s" % (size, b"".join(offsets))
    file += b"trailer\n<< /Size %d /Root 1 0 R %s >>\n" % (size, trailer_keys)
    return bytes(file + b"startxref\n%d\n%%%%EOF\n" % start)


def stream(content, keys=b""):
    packed = zlib.compress(content)
    head = b"<< /Length %d /Filter /FlateDecode %s >>" % (len(packed), keys)
    return b"%s\nstream\n%s\nendstream" % (head, packed)


def drawn(text):
    lines = [part for line in text.split("\n") for part in textwrap.wrap(line, 95) or [""]]
    assert len(lines) <= 60, "the text does not fit on a page"
    shown = b" ".join(b"<%s> Tj T*" % line.encode("cp1252").hex().encode() for line in lines)
    return b"BT /F1 10 Tf 12 TL 54 756 Td %s ET" % shown


def encrypted_pdf():
    """No password fits its keys, so a reader asks for one."""
    keys = b"/O <%s> /U <%s>" % (b"ab" * 32, b"cd" * 32)
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -44 %s >> /ID [<00> <00>]" % keys
    return pdf("Secret", trailer_keys=lock)
