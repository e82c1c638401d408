"""The Python step of check_image.yaml. Its import shows that the image has its requirements."""

import humanize


def tidy(row):
    return humanize.apnumber(1) + " " + row["text"]
