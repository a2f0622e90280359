import json
import threading
from urllib.parse import parse_qs
from wsgiref.simple_server import make_server
from wsgiref.validate import validator

import pytest

from worldkit import Browser

HOME = """<html><head><title>Hub</title><style>p {}</style><script>let secret</script></head><body>
<h1>Orders &amp; more</h1><!-- secret --><p hidden>secret <a href=/x>x</a><p style="display: none">secret
<p>See <a href="orders/">the   orders</a> or <a href="{elsewhere}">that</a>.
<ul><li>one<li><p>two</p></ul>
<table><tr><th>Id<th>Note<tr><td>7<td>a<br>b<tr><td><td>c</table>
<img src="/photo.png" alt="a jug"> <a href="/notes.txt" download="../my notes.txt">notes</a>
<form method=post action=/send><input type=hidden name=token value=t><input name=to placeholder=To>
<textarea name=text>
hi</textarea><select name=size><option>S<option value=l selected>Large</select>
<input type=checkbox name=rush><input type=radio name=by value=a checked><input type=radio name=by value=b>
<input name=off value=x disabled><button name=do value=keep>Keep</button><button
 name=do value=send>Send</button>
</form><form action="/echo?old=1"><input name=q></form>"""


class App:
    def __init__(self, elsewhere="mailto:a@example.test"):
        self.elsewhere, self.posts = elsewhere, []

    def __call__(self, environ, start):
        path, status, headers = environ["PATH_INFO"], "200 OK", {"Content-Type": "text/html"}
        body = HOME.replace("{elsewhere}", self.elsewhere)
        if path == "/send":
            self.posts.append(parse_qs(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])).decode()))
            status, headers = "303 See Other", headers | {"Location": "echo", "Set-Cookie": "who=me; Path=/"}
        elif path == "/echo":
            body = f"{environ['REQUEST_METHOD']} {environ['QUERY_STRING']} {environ.get('HTTP_COOKIE')}"
        elif path in ("/away", "/loop"):
            status, headers["Location"] = "302 Found", self.elsewhere if path == "/away" else path
        elif path == "/orders/":
            body = "".join(f"<p>order {n} " + "word " * 9 for n in range(30))
        elif path in ("/photo.png", "/notes.txt"):
            body, headers["Content-Type"] = (
                environ["QUERY_STRING"],
                "image/png" if "png" in path else "text/plain",
            )
        elif path == "/crash":
            raise KeyError("secret")
        start(status, list(headers.items()))
        return [body.encode()]


@pytest.fixture
def served():
    servers = []

    def serve(app):
        servers.append(server := make_server("127.0.0.1", 0, app))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(params=["function", "server"])
def browsing(request, served, tmp_path, monkeypatch):
    (tmp_path / "downloads").mkdir()
    monkeypatch.setenv("RECORD_DIR", str(tmp_path))
    monkeypatch.setenv("DOWNLOAD_DIR", str(tmp_path / "downloads"))
    return lambda app, **options: Browser(
        validator(app) if request.param == "function" else served(app), **options
    )


def log(folder):
    return [json.loads(line) for line in (folder / "browser.jsonl").read_text().splitlines()]


def test_a_page_is_text_with_numbers_and_nothing_hidden(browsing):
    assert browsing(App()).open().splitlines() == [
        *("Hub | / | screen 1 of 1", "", "# Orders & more", "", "See [1]the orders or [2]that.", ""),
        *("- one", "- two", "", "Id | Note", "7 | a b", " | c", "", "[3](image: a jug) [4]notes"),
        '[5]<text To: ""> [6]<text text: "hi"> [7]<select size: S / *Large*> [8]<checkbox rush: off> '
        '[9]<radio by: on> [10]<radio by: off> [11]<text off: "x", disabled> '
        "[12]<button Keep> [13]<button Send>",
        '[14]<text q: "">',
    ]


def test_a_long_page_comes_a_screen_at_a_time_and_each_is_logged(browsing, tmp_path):
    browser = browsing(App(), screen_characters=700)
    browser.open()
    screens = [browser.click(1), browser.scroll(), browser.scroll()]
    assert [line.split()[1] for line in "\n".join(screens).splitlines() if line.startswith("order")] == [
        str(n) for n in range(30)
    ]
    assert ["Scroll down" in screen for screen in screens] == [True, True, False]
    with pytest.raises(ValueError, match="this page has 3"):
        browser.scroll()
    assert [browser.read(), browser.scroll("up"), browser.read(1)] == screens[::-1]
    assert browser.back().startswith("Hub")
    seen = [(each["address"], each["screen"]) for each in log(tmp_path)]
    assert seen == [("/", 1), *(("/orders/", n) for n in (1, 2, 3, 3, 2, 1)), ("/", 1)]


def test_forms_are_sent_as_a_browser_sends_them(browsing):
    browser = browsing(app := App())
    browser.open()
    browser.type(5, "Zoë & co"), browser.type(7, "s"), browser.click(8), browser.click(10)
    assert browser.click(13).endswith("GET who=me")
    sent = {"token": "t", "to": "Zoë & co", "text": "hi", "size": "S", "rush": "on", "by": "b", "do": "send"}
    browser.back()
    assert app.posts == [{name: [value] for name, value in sent.items()}]
    browser.type(14, "a b")
    assert browser.submit(14).endswith("GET q=a+b who=me")


def test_misuse_is_explained(browsing):
    browser = browsing(App())
    with pytest.raises(ValueError, match="no page is open"):
        browser.click(1)
    browser.open()
    for words, use, *arguments in [
        ("no \\[0\\]", browser.click, 0),
        ("Use `type`", browser.click, 5),
        ("disabled", browser.type, 11, "x"),
        ("not a field", browser.type, 1, "x"),
        ("offers: S / Large", browser.type, 7, "XL"),
        ("give the number", browser.submit),
        ("no page to go back", browser.back),
        ("without end", browser.open, "/loop"),
    ]:
        with pytest.raises(ValueError, match=words):
            use(*arguments)
    assert "error 500" in (shown := browser.open("/crash")) and "secret" not in shown


def test_it_cannot_leave_its_app(browsing, served, tmp_path):
    visits = []
    other = served(lambda environ, start: visits.append(1) or App()(environ, start))
    assert "Hub" in Browser(other).open() and visits.pop()
    browser = browsing(App(other + "/"))
    browser.open()
    (tmp_path / "own.txt").write_text("mine")
    ways = [other, other.removeprefix("http:"), "/away", (tmp_path / "own.txt").as_uri(), "javascript:go()"]
    for use, argument in [(browser.click, 2), *((browser.open, way) for way in ways)]:
        with pytest.raises(ValueError, match="cannot leave"):
            use(argument)
    assert visits == [] and sum("refused" in each for each in log(tmp_path)) == 6


def test_downloads_get_plain_names_and_never_replace_another_file(browsing, tmp_path):
    browser = browsing(App())
    browser.open()
    assert "downloads/photo.png" in browser.click(3) and "downloads/my_notes.txt" in browser.click(4)
    assert "photo-2.png" in browser.open("/photo.png?other") and "photo.png" in browser.click(3)
    assert (tmp_path / "downloads/photo-2.png").read_text() == "other" and browser.read().startswith("Hub")


def test_a_folder_is_an_app_that_shows_only_its_own_files(tmp_path):
    (tmp_path / "site/a b").mkdir(parents=True)
    (tmp_path / "site/a b/index.html").write_text('<a href="n.txt">n</a>')
    (tmp_path / "site/a b/n.txt").write_text("<b>  as it is")
    (tmp_path / "outside.txt").write_text("mine")
    (tmp_path / "site/link.txt").symlink_to("../outside.txt")
    browser = Browser(tmp_path / "site")
    assert browser.open("a b") and browser.click(1).endswith("\n<b>  as it is")
    for address in ("/../outside.txt", "/%2e%2e/outside.txt", "/link.txt", "/%00"):
        assert "error 404" in browser.open(address)


@pytest.mark.parametrize("app", ["https://127.0.0.1", "http://example.test", "no-such-folder"])
def test_an_app_must_be_local(app):
    with pytest.raises(ValueError, match=app):
        Browser(app)


def test_calc_and_wordcount():
    browser = Browser(App())
    sums = {"0.1 + 0.2": "0.3", "round(2.675, 2)": "2.68", "-2 ^ 2 × 3": "-12", "max(1, 7 / 2)": "3.5"}
    assert {text: browser.calc(text) for text in sums} == sums
    for text in (
        "1/0",
        "9^9^9^9",
        "open('x')",
        "1,200",
        "$5",
        "True",
        "(" * 900,
        "min(1)",
        "(-1)^0.5",
        "0x1",
    ):
        with pytest.raises(ValueError, match="that"):
            browser.calc(text)
    assert browser.wordcount("It's a well-made\njug.") == "4 words, 21 characters"
