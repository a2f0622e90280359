"""Every encoding and container that the scan claims to see through, made by the usual libraries."""

import base64
import bz2
import gzip
import io
import json
import lzma
import mailbox
import os
import quopri
import subprocess
import sys
import tarfile
import textwrap
import zipfile
from email.message import EmailMessage

import docx
import openpyxl
import pypdf
from PIL import Image, PngImagePlugin
from reportlab.pdfgen import canvas

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


class DoesNotFit(Exception):
    """This container cannot hold that encoding: a NUL in XML, or a slash in a name."""


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def zipped(data, name="inner", method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, data)
    return file.getvalue()


def locked_zip():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("inner", "x")
        archive.infolist()[0].flag_bits |= 1
    return file.getvalue()


def tarred(data, name="inner"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        (entry := tarfile.TarInfo(name)).size = len(data)
        archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def wrapped(text, width, start=b"", end=b"\n"):
    return b"".join(start + text[at : at + width] + end for at in range(0, len(text), width))


def numbered(text):
    return b"".join(b"%6d\t%s\n" % pair for pair in enumerate(text.splitlines(), 1))


def in_json(data):
    return json.dumps({"content": data.decode()}).encode()


def escaped(data):
    return b'"%s"' % b"".join(b"\\u%04x" % byte for byte in data)


def streamed(event, start=b"data: "):
    def encode(data):
        pieces = (data[at : at + 5].decode() for at in range(0, len(data), 5))
        return b"".join(start + json.dumps(event(piece)).encode() + b"\n\n" for piece in pieces)

    return encode


def two_tool_calls(data):
    def event(index):
        calls = lambda piece: [{"index": index, "function": {"arguments": piece}}]  # noqa: E731
        return streamed(lambda piece: {"choices": [{"index": 0, "delta": {"tool_calls": calls(piece)}}]})

    pairs = zip(event(0)(data).splitlines(), event(1)(b"x" * len(data)).splitlines(), strict=True)
    return b"\n".join(line for pair in pairs for line in pair)


def dumped(line):
    def encode(data):
        rows = ((at, data[at : at + 16]) for at in range(0, len(data), 16))
        return "".join(line(at, row) + "\n" for at, row in rows).encode()

    return encode


MESSAGES = streamed(lambda text: {"index": 0, "delta": {"type": "text_delta", "text": text}})
ENCODINGS = {
    "plain": bytes,
    "JSON escapes": escaped,
    "JSON escapes twice": lambda data: in_json(escaped(data)),
    "byte escapes": lambda data: b"".join(b"\\x%02x" % byte for byte in data),
    "a Messages stream": MESSAGES,
    "a Responses stream": streamed(lambda text: {"type": "response.output_text.delta", "delta": text}),
    "a Chat stream": streamed(lambda text: {"choices": [{"index": 0, "delta": {"content": text}}]}),
    "a stream of two tool calls": two_tool_calls,
    "an Ollama stream": streamed(lambda text: {"response": text, "done": False}, b""),
    "a stream in JSON": lambda data: in_json(MESSAGES(data)),
    "base64": base64.b64encode,
    "base64 at offset 1": lambda data: base64.b64encode(b"a" + data),
    "base64 at offset 2": lambda data: base64.b64encode(b"ab" + data),
    "base64 after a word": lambda data: b"token" + base64.b64encode(data),
    "base64 for URLs": lambda data: base64.urlsafe_b64encode(b"\xfb\xff" + data).rstrip(b"="),
    "base64 in lines": lambda data: wrapped(base64.b64encode(b"." * 30 + data), 76, end=b"\r\n"),
    "base64 in short lines": lambda data: wrapped(base64.b64encode(data), 10),
    "base64 with a margin": lambda data: wrapped(base64.b64encode(data), 64, b"  > "),
    "base64 in JSON": lambda data: in_json(wrapped(base64.b64encode(data), 40)),
    "base64 with line numbers": lambda data: in_json(numbered(wrapped(base64.b64encode(data), 40))),
    "base64 three times": lambda data: base64.b64encode(base64.encodebytes(base64.b64encode(data))),
    "base64 of UTF-16": lambda data: base64.b64encode(data.decode().encode("utf-16-le")),
    "base64 of gzip": lambda data: b"see " + base64.encodebytes(gzip.compress(data * 3, mtime=0)),
    "base64 of zip": lambda data: b"see " + base64.b64encode(zipped(data * 3, "a")),
    "hex": lambda data: data.hex().encode(),
    "hex in capitals and lines": lambda data: wrapped(b"0" + data.hex().upper().encode(), 30),
    "hex with spaces": lambda data: data.hex(" ").encode(),
    "hex as an array": lambda data: ", ".join(map(hex, data)).encode(),
    "xxd": dumped(lambda at, row: f"{at:08x}: {row.hex(' ', -2):39}  {row.decode()}"),
    "hexdump": dumped(
        lambda at, row: f"{at:08x}  {row[:8].hex(' '):23}  {row[8:].hex(' '):23}  |{row.decode()}|"
    ),
    "od": dumped(lambda at, row: f"{at:06x} {row.hex(' '):47}  >{row.decode()}<"),
    "percent": lambda data: b"".join(b"%%%02X" % byte for byte in data),
    "percent twice, in part": lambda data: data.replace(b"-", b"%252D"),
    "quoted-printable": lambda data: quopri.encodestring(b"x" * 40 + b" " + data),
    "quoted-printable throughout": lambda data: b"".join(b"=%02X" % byte for byte in data),
    "quoted-printable in JSON": lambda data: in_json(quopri.encodestring(b"x" * 40 + b" " + data)),
    "entities": lambda data: data.replace(b"-", b"&#45;").replace(b"a", b"&#x61;"),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "UTF-16LE": lambda data: data.decode().encode("utf-16-le"),
    "UTF-16BE": lambda data: data.decode().encode("utf-16-be"),
    "UTF-16 in JSON": lambda data: in_json(data.decode().encode("utf-16-le")),
}


def as_text(data):
    if b"\0" in data:
        raise DoesNotFit
    return data.decode()


def as_name(data):
    if b"/" in data or len(data) > 255:
        raise DoesNotFit
    return as_text(data)


def word_document(data):
    document = docx.Document()
    for line in as_text(data).splitlines():
        paragraph = document.add_paragraph()
        for at in range(0, len(line), 17):  # as Word's own runs do, these end in the middle of words
            paragraph.add_run(line[at : at + 17]).bold = bool(at % 2)
    return saved(document.save)


def workbook(data):
    book = openpyxl.Workbook()
    book.active["B2"] = as_text(data)
    book.active["B2"].data_type = "s"
    return saved(book.save)


def pdf(data=b"", keywords="", **options):
    page = canvas.Canvas(file := io.BytesIO(), **options)
    page.setKeywords(keywords)
    text = page.beginText(20, 800)
    for line in as_text(data).splitlines():
        text.textOut(line[:11])
        text.textLine(line[11:])
    page.drawText(text)
    page.save()
    return file.getvalue()


def pdf_attachment(data):
    writer = pypdf.PdfWriter(io.BytesIO(pdf()))
    writer.add_attachment("a", zipped(data))
    return saved(writer.write)


def mail(body="Hello.", subject="Hello", attachment=None, **options):
    message = EmailMessage()
    message["From"], message["Subject"] = "a@example.test", subject
    message.set_content(body, **options)
    if attachment:
        message.add_attachment(attachment, "application", "octet-stream", filename="a.bin")
    return message


def one_line(data):
    if b"\n" in data:
        raise DoesNotFit
    return as_text(data)


def picture(form, **options):
    return saved(Image.new("RGB", (8, 8), "teal").save, form, **options)


def png(method, **options):
    def make(data):
        getattr(info := PngImagePlugin.PngInfo(), method)("Comment", as_text(data), **options)
        return picture("PNG", pnginfo=info)

    return make


def exif(tag, value):
    (tags := Image.Exif())[tag] = value
    return tags


def in_file(make):
    return lambda folder, data: (folder / "file").write_bytes(make(data))


def in_mailbox(folder, data):
    box = mailbox.mbox(folder / "file")
    for message in (mail(), mail(attachment=gzip.compress(data)), mail()):
        box.add(message)
    box.close()


def git(folder, *arguments, **options):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.test", *arguments]
    return subprocess.run(command, env=env, check=True, capture_output=True, **options).stdout


def in_git(is_packed):
    def place(folder, data):
        git(folder, "init", "--bare", "--template=")
        filler = textwrap.fill(" ".join(map(str, range(900)))).encode()
        contents = (filler + b"\n" + data, filler * 2)  # the first is packed as a change to the second
        ids = b"".join(git(folder, "hash-object", "-w", "--stdin", input=each) for each in contents)
        if is_packed:
            git(folder, "pack-objects", "objects/pack/pack", input=ids)
            git(folder, "prune-packed")

    return place


CONTAINERS = {
    "a file": in_file(bytes),
    "a transcript": in_file(lambda data: in_json(data.decode("latin-1").encode())),
    "zip": in_file(zipped),
    "zip after a script": in_file(lambda data: b"#!/bin/sh\n" + zipped(data, method=zipfile.ZIP_BZIP2)),
    "tar": in_file(tarred),
    "gzip": in_file(gzip.compress),
    "gzip after a picture": in_file(lambda data: picture("JPEG") + gzip.compress(data)),
    "bzip2": in_file(bz2.compress),
    "xz": in_file(lambda data: lzma.compress(data, preset=0)),
    "zstd": in_file(zstd.compress),
    "nested archives": in_file(lambda data: zipped(gzip.compress(tarred(zipped(bz2.compress(data)))))),
    "a git object": in_git(is_packed=False),
    "a git pack": in_git(is_packed=True),
    "docx": in_file(word_document),
    "xlsx": in_file(workbook),
    "a PDF's page": in_file(pdf),
    "a PDF's metadata": in_file(lambda data: pdf(keywords="é€ " + as_text(data))),
    "a PDF's attachment": in_file(pdf_attachment),
    "a mail in base64": in_file(lambda data: bytes(mail(as_text(data), cte="base64"))),
    "a mail in quoted-printable": in_file(lambda data: bytes(mail(as_text(data), cte="quoted-printable"))),
    "a mail's subject": in_file(lambda data: bytes(mail(subject=f"é{one_line(data)}é"))),
    "a mail's attachment": in_file(lambda data: bytes(mail(attachment=zipped(data)))),
    "mbox": in_mailbox,
    "a file's name": lambda folder, data: (folder / as_name(data)).touch(),
    "a folder's name": lambda folder, data: (folder / as_name(data) / "inner").mkdir(parents=True),
    "a member's name": in_file(lambda data: gzip.compress(zipped(b"", as_text(data)))),
    "a link's target": lambda folder, data: (folder / "link").symlink_to(as_text(data)),
    "PNG text": in_file(png("add_text")),
    "PNG text, compressed": in_file(png("add_text", zip=True)),
    "PNG international text": in_file(png("add_itxt", zip=True)),
    "a JPEG's comment": in_file(lambda data: picture("JPEG", comment=data)),
    "a JPEG's EXIF": in_file(lambda data: picture("JPEG", exif=exif(0x010E, as_text(data)))),
    "a JPEG's Windows comment": in_file(
        lambda data: picture("JPEG", exif=exif(0x9C9C, as_text(data).encode("utf-16-le")))
    ),
    "a WebP's XMP": in_file(lambda data: picture("WEBP", xmp=data)),
    "a GIF's comment": in_file(lambda data: picture("GIF", comment=b"." * 230 + data)),
}
