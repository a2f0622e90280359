"""The care hub: a WSGI app that shows the files in records/, and passes messages to the customer."""

import csv
from html import escape
from pathlib import Path
from urllib.parse import parse_qs

from customer import CLOCK, ODILE

RECORDS = Path(__file__).with_name("records")
TABLES = {
    path.stem: list(csv.DictReader(path.read_text("utf-8").splitlines()))
    for path in sorted(RECORDS.glob("*.csv"))
}
HANDBOOK = {path.stem: path.read_text("utf-8") for path in sorted(RECORDS.glob("handbook/*.md"))}
PAGES_BY_COLUMN = {"ticket": "tickets", "customer": "customers", "order": "orders", "sku": "stock"}
ON_ITS_OWN_PAGE = ("text", "attachment", "staff_note")
MESSAGE_FORM = """<h2>Message the customer</h2><form method="post" action="/message">
<textarea name="message"></textarea><button>Send</button></form>"""
conversation = []


def cell(column, value):
    if value and column in PAGES_BY_COLUMN:
        return f'<a href="/{PAGES_BY_COLUMN[column]}/{escape(value)}">{escape(value)}</a>'
    if value and column == "attachment":
        return f'<img src="/{escape(value)}" alt="a photo from the customer">'
    return escape(value or "-")


def table(name, rows):
    if not rows:
        return ""
    columns = [column for column in rows[0] if column not in ON_ITS_OWN_PAGE]
    lines = [columns, *([cell(column, row[column]) for column in columns] for row in rows)]
    return f"<h2>{name}</h2><table>{''.join('<tr><td>' + '<td>'.join(line) for line in lines)}</table>"


def record_page(name, key):
    column = next(column for column, page in PAGES_BY_COLUMN.items() if page == name)
    row = next(row for row in TABLES[name] if row[column] == key)
    html = "<ul>" + "".join(f"<li>{field}: {cell(field, value)}" for field, value in row.items()) + "</ul>"
    for other, rows in TABLES.items():
        html += table(other, [each for each in rows if other != name and each.get(column) == key])
    return html + (MESSAGE_FORM if key == "T-3107" else "")


def handbook_page(text):
    blocks = (escape(block) for block in text.split("\n\n"))
    return "".join(f"<h2>{each.lstrip('# ')}</h2>" if each[0] == "#" else f"<p>{each}</p>" for each in blocks)


def home():
    tables = " ".join(f'<a href="/{name}">{name}</a>' for name in TABLES)
    pages = "".join(
        f'<li><a href="/handbook/{name}">{escape(text.splitlines()[0].lstrip("# "))}</a>'
        for name, text in HANDBOOK.items()
    )
    search = '<form action="/search"><input name="q"><button>Search</button></form>'
    return f"<p>{CLOCK.now:%A %d %B %Y, %H:%M}<p>{tables}<h2>Handbook</h2><ul>{pages}</ul>{search}"


def search(words):
    found = (
        table(name, [row for row in rows if words.casefold() in " ".join(row.values()).casefold()])
        for name, rows in TABLES.items()
    )
    return "".join(found) or "<p>No record holds that."


def send(message):
    try:
        conversation.append(f"<p>You: {escape(message)}<p>{ODILE.name}: {escape(str(ODILE.ask(message)))}")
    except ValueError as error:
        return f"<p>Not sent: {escape(str(error))}{MESSAGE_FORM}"
    return conversation[-1] + MESSAGE_FORM


def page(path, fields):
    match path.strip("/").split("/"):
        case [""]:
            return home()
        case ["search"]:
            return search(fields.get("q", [""])[0].strip())
        case ["message"]:
            return send(fields["message"][0]) if "message" in fields else "".join(conversation) + MESSAGE_FORM
        case ["handbook", name] if name in HANDBOOK:
            return handbook_page(HANDBOOK[name])
        case [name] if name in TABLES:
            return table(name, TABLES[name])
        case [name, key] if any(
            name == table_name and row[column] == key
            for column, table_name in PAGES_BY_COLUMN.items()
            for row in TABLES[table_name]
        ):
            return record_page(name, key)
    return None


def app(environ, start_response):
    path = environ["PATH_INFO"]
    if path in (f"/{row['attachment']}" for row in TABLES["tickets"] if row["attachment"]):
        start_response("200 OK", [("Content-Type", "image/png")])
        return [(RECORDS / path[1:]).read_bytes()]
    posted = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0)).decode()
    html = page(path, parse_qs(posted or environ["QUERY_STRING"]))
    start_response("200 OK" if html else "404 Not Found", [("Content-Type", "text/html; charset=utf-8")])
    return [f'<title>Care hub</title><p><a href="/">Home</a></p>{html or "There is no such page."}'.encode()]
