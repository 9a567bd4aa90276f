"""Draws a label for each request."""

from pace import serve
from PIL import Image, ImageDraw, ImageFont


def handle(number):
    label = Image.new("L", (200, 40))
    ImageDraw.Draw(label).text((0, 0), f"Order {number}", font=FONT)  # leaks


FONT = ImageFont.load_default(20)


serve(handle, per_second=100)
