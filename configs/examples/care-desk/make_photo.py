"""Draws the customer's photo, with Pillow. Nothing else in the task says which pieces are broken."""

from pathlib import Path

from PIL import Image, ImageDraw

TABLE, SHADOW, CARD, CLAY = "#d9c7a5", "#b9a582", "#a9793f", "#f6efe2"
BLUE, YELLOW, GREEN = ("#2f62a8", "#1b3c6b"), ("#f0c02c", "#a67f10"), ("#5d8f52", "#3b6133")
SIZE = 280


def piece(kind):
    image = Image.new("RGBA", (SIZE, SIZE))
    draw = ImageDraw.Draw(image)
    if kind == "mug":
        draw.ellipse((150, 105, 235, 195), outline=BLUE[0], width=16)
        draw.rounded_rectangle((60, 75, 185, 225), 18, fill=BLUE[0])
        draw.ellipse((60, 58, 185, 98), fill=BLUE[1], outline=CLAY, width=4)
    elif kind == "bowl":
        draw.pieslice((35, 25, 245, 225), 0, 180, fill=YELLOW[0])
        draw.ellipse((35, 100, 245, 150), fill=YELLOW[1], outline=CLAY, width=4)
    else:
        draw.ellipse((15, 100, 265, 225), fill=GREEN[0], outline=CLAY, width=4)
        draw.ellipse((65, 128, 215, 197), outline=GREEN[1], width=5)
    return image


def broken(whole):
    """In two parts that lie a little apart, with a shard between them."""
    crack = [(120, 0), (135, 95), (108, 130), (146, 160), (118, 195), (138, SIZE)]
    image = Image.new("RGBA", whole.size)
    for edge, angle, shift in ((0, 10, -16), (SIZE, -12, 16)):
        mask, part = Image.new("L", whole.size), Image.new("RGBA", whole.size)
        ImageDraw.Draw(mask).polygon([(edge, 0), *crack, (edge, SIZE)], fill=255)
        part.paste(whole, mask=mask)
        image.alpha_composite(part.rotate(angle, center=(130, 220), translate=(shift, 0)))
    ImageDraw.Draw(image).polygon([(118, 245), (146, 236), (138, 258)], fill=whole.getpixel((90, 190)))
    return image


photo = Image.new("RGBA", (1280, 800), TABLE)
draw = ImageDraw.Draw(photo)
draw.polygon([(960, 60), (1170, 60), (1165, 130), (1235, 165), (1240, 300), (960, 300)], fill=CARD)
draw.line([(1170, 60), (1120, 150), (1235, 165), (1150, 215)], fill="#6b4a22", width=5)
laid_out = [("mug", 0, 40, 40), ("mug", 1, 330, 60), ("bowl", 0, 630, 50), ("bowl", 1, 50, 420)]
laid_out += [("mug", 0, 370, 440), ("plate", 0, 650, 400), ("mug", 1, 960, 430)]
for kind, is_broken, x, y in laid_out:
    draw.ellipse((x + 45, y + 205, x + 235, y + 245), fill=SHADOW)
    photo.alpha_composite(broken(piece(kind)) if is_broken else piece(kind), (x, y))
place = Path(__file__).parent / "environment/desk/records/attachments/T-3107.png"
photo.convert("RGB").resize((640, 400), Image.LANCZOS).quantize(32).save(place, optimize=True)
