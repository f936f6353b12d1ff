import re
from html.parser import HTMLParser

import httpx
import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bellpull.gateway.http.pages.markdown import render
from testing.processes import wait_for

BLOCKS = [
    "\n",
    "\n",
    "\n\n",
    "a",
    "b c",
    "# ",
    "#",
    "- ",
    "1. ",
    "2",
    "> ",
    "    ",
    "  ",
    "```",
    "~~~py",
]
INLINE = ["---", "===", "a|b", "-|-", "|", "**", "`", "[x]: y", "[x]", "\t", "\u2028", "\x0c", "🦊"]
FORMULAS = [
    "\n",
    "\n",
    "\n\n",
    "$",
    "$$",
    "\\[",
    "\\]",
    "x^2",
    "a",
    " ",
    "- ",
    "> ",
    "=",
    "```",
    "|",
    "a: ",
    "\\begin{cases}",
    "\\end{cases}",
    "\n-|-\n",
]
HOSTILE = [
    *("<script>", "<img src=x onerror=y>", "[a](", "![a](", ")", '"', "<", ">", "&#106;", "\n"),
    *("javascript:a", "JaVa\tScript:a", "data:text/html,a", "//a.test", "http://a.test", "/slots"),
    *('```"><b onclick=y>\n', "```html\n", " ", "a|b\n-:|-\n"),
]


def texts(pieces):
    return st.lists(st.sampled_from(pieces), max_size=25).map("".join)


@given(texts(BLOCKS + INLINE) | texts(FORMULAS))
@example("1. a\n\n2. b\n")
@example("a\nx|y\n-|-z\n")
@example("```\na\n\nb\n\nc\n")
@settings(max_examples=500)
def test_a_text_that_grows_renders_as_it_does_whole(text):
    settled, rest, unsettled = "", "", ""
    for character in text:
        unsettled += character
        more, lines, rest = render(unsettled)
        settled += more
        unsettled = unsettled.split("\n", lines)[-1]
    whole = render(text)
    assert settled + rest == whole.settled + whole.rest


def test_finished_blocks_are_not_sent_again():
    assert render("# a\n\nb\n\nc\nd\ne") == (
        "<h1>a</h1>\n<p>b</p>\n",
        4,
        "<p>c<br>\nd<br>\ne</p>\n",
    )


class Inert(HTMLParser):
    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "img", "b")
        for name, value in attributes:
            assert name in ("class", "data-language", "href", "rel", "target", "title")
            assert name != "href" or value.startswith("http://")


@given(texts(HOSTILE))
@settings(max_examples=300)
def test_no_text_becomes_active_html(text):
    settled, _, rest = render(text)
    Inert().feed(settled + rest)


@pytest.mark.parametrize(
    "text", ["a <T> b", "[1]: notes.txt", "main.py and x.io", "a_b_c", "2 * 3"]
)
def test_ordinary_text_is_kept(text):
    assert render(text).rest == f"<p>{text.replace('<', '&lt;').replace('>', '&gt;')}</p>\n"


def test_br_breaks_a_line_in_a_cell_and_is_text_elsewhere():
    settled, _, rest = render("| a<br>b |\n|-|\n| **c<BR />d** `<br>` <br x> |\n\ne<br>")
    for part in ("a<br>b", "c<br>d", "<code>&lt;br&gt;</code> &lt;br x&gt;", "e&lt;br&gt;"):
        assert part in settled + rest


def html_of(text):
    settled, _, rest = render(text)
    return settled + rest


X_SQUARED = "<msup><mi>x</mi><mn>2</mn></msup>"


@pytest.mark.parametrize(
    "text", ["$x^2$", r"a \(x^2\) b", "($ x^2 $)", "$x^2$th", "**$x^2$**", "是$x^2$的", "$5, $x^2$"]
)
def test_a_formula_in_a_line_is_typeset(text):
    assert re.findall("<math.*?</math>", html_of(text)) == [f"<math>{X_SQUARED}</math>"]


@pytest.mark.parametrize(
    "text",
    [
        "$$x^2$$",
        r"so \[ x^2 \] it is",
        "Then\n$$\nx^2\n$$\nand on",
        "1. Step\n   \\[\n   x^2\n   \\]\n2. Next",
        "> $$ x^2\n> $$.",
        "**Answer:** $$\nx^2\n$$",
        "- So\n  it is \\[\n  x^2\n  \\]\n- Next",
        "$$\n\nx^2\n\n$$",
    ],
)
def test_a_displayed_formula_is_typeset(text):
    found = re.findall("<math.*?</math>", html_of(text))
    assert found == [f'<math display="block">{X_SQUARED}</math>']


def words_of(html):
    return re.sub(r"<.*?>|\s|&nbsp;|\N{INVISIBLE SEPARATOR}", "", html)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        *(("H$_2$O", "H2O"), ("10$^{-3}$", "10−3"), (r"2$\pi$", "2π"), (r"$\mu$m", "μm")),
        *(("$1 - xy$", "1−xy"), ("$0 < ab < 1$", "0&lt;ab&lt;1")),
        ("So \\[\nx\n=\ny\n+ c\n\\]", "Sox=y+c"),
        ("$$\n\nx\n\n$$\nSo $y$ is **it**", "xSoyisit"),
    ],
)
def test_a_formula_among_words_leaves_no_delimiter(text, shown):
    assert words_of(html_of(text)) == shown


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("$|x|$ | size", ["|x|", "size"]),
        ("$P(A|B)$ | $P(A\\|B)$", ["P(A|B)", "P(A|B)"]),
        ("$\\|x\\|$ | norm", ["‖x‖", "norm"]),
        ("$ | $", ["$", "$"]),
        ("$5 | `$a\\|b$`", ["$5", "$a|b$"]),
    ],
)
def test_a_bar_in_a_formula_does_not_end_its_cell(row, cells):
    html = html_of(f"| a | b |\n|-|-|\n| {row} |")
    assert [words_of(cell) for cell in re.findall("<td>(.*?)</td>", html)] == cells
    assert f"| {row} |" in html_of(f"```\n| {row} |\n```")


@pytest.mark.parametrize(
    ("latex", "shown"),
    [
        ("a\n=\nb\n- c\n+ d", "a=b−c+d"),  # as Markdown, a heading and two lists
        ("a_1 * b_2 * c", "a1∗b2∗c"),
        ("p = 5% + q", "p=5%+q"),
        (r"\begin{align} a &= b \\ &= c \end{align}", "a=b=c"),
        (r"\begin{equation} \begin{split} a &= b \end{split} \label{x} \end{equation}", "a=b"),
        (r"a &= b \\ c &= d \tag{7}", "a=bc=d(7)"),
        (r"\begin{cases} 1 \\[4pt] 0 \end{cases}", "{10"),
        ("\\begin{aligned} a &= b \\\\\n\n&= c \\end{aligned}", "a=b=c"),
        (r"\text{d_k} + \text{R&D}", "d_k+R&amp;D"),
        (r"\boxed{\text{<b> costs \$5}}", "&lt;b&gt;costs$5"),
    ],
)
def test_a_formula_keeps_all_its_symbols(latex, shown):
    html = html_of(f"$$\n{latex}\n$$")
    assert "style=" not in html.replace("displaystyle=", "")
    assert words_of(re.search("<math.*</math>", html)[0]) == shown


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5 and $10, or $5-$10, or $5/$6, or ($5) to ($10).",
        "From US$5 to US$10, 5$ or 10$, $5 or 10$, and 5 $ or 10 $ each.",
        "It is $ 5 or $ 10, or $ 5 - $ 10.",
        "**$5** to **$10** and $1,000.50 + $2",
        "Rated $$ to $$$, in $HOME/$USER or $A:$B",
        r"Pay \$x\$, and see \[1\] or \[the notes\].",
        "折后$4。 价格为5$, 8 $; R$ 5, or $MY_HOME/$_x",
        "$$ - moderate, $$ - nice, and \\[TODO: fix\\]",
        "Rated $$\n- cheap\n- good",
        "$5 for `$x$` or `a$` and `\\(x\\)`",
        "```sh\necho $x$ $$\n$$\nx^2\n$$\n```",
        "    $$\n    x^2\n    $$",
    ],
)
def test_prices_and_code_are_no_formulas_at_any_point_of_a_stream(text):
    # A code span is none until it closes, so its words are not looked at before that.
    begun = [text[:end] for end in range(len(text) + 1) if text[:end].count("`") % 2 == 0]
    assert [part for part in [*begun, text] if "<math" in html_of(part)] == []


@pytest.mark.parametrize(
    "text",
    [r"$\ce{H_2O} *a*$", r"\(\frac{a\)", "$$\n\\frac{a}\n- b", f"$${'{' * 50_000}$$"],
    ids=len,
)
def test_a_formula_that_is_unknown_unfinished_or_too_long_is_shown_as_written(text):
    assert re.sub("<.*?>", "", html_of(text)).strip() == text


def post(url, *texts):
    return httpx.post(f"{url}/pages/render", json={"texts": texts}, timeout=120)


def test_a_text_that_takes_too_long_costs_only_its_own_formatting(parrot):
    # This lexer looks for the end of the comment from each of its beginnings.
    slow = "```js\n" + "/* " * 60_000
    assert [bool(one) for one in post(parrot, "a", slow, "b").json()["rendered"]] == [1, 0, 1]


def test_the_limits_are_named(parrot):
    assert "at most 32" in post(parrot, *"a" * 33).json()["error"]["message"]
    assert "200000" in post(parrot, "a" * 200_001).json()["error"]["message"]
    for seconds in ("61", "nan", "soon"):
        assert "give 0 to 60" in httpx.get(f"{parrot}/pages/state?seconds={seconds}").text


def test_only_the_pages_files_are_served_and_a_browser_can_keep_them(parrot):
    for path in ("/web/", "/web/chat", "/web/%2e%2e/state.py", "/web/missing.js"):
        assert httpx.get(parrot + path).status_code == 404
    etag = httpx.get(f"{parrot}/web/chat/main.js").headers["etag"]
    assert (
        httpx.get(f"{parrot}/web/chat/main.js", headers={"if-none-match": etag}).status_code == 304
    )


def test_the_worker_is_replaced_and_ends_with_the_gateway(processes):
    server = processes.parrot()

    def worker():
        wait_for(lambda: post(server.ready(), "a").status_code == 200, "a worker")
        [child] = psutil.Process(server.popen.pid).children()
        return child

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    first = worker()
    first.kill()
    wait_for(lambda: has_ended(first), "the worker's end")
    second = worker()
    assert second.pid != first.pid
    server.kill()
    wait_for(lambda: has_ended(second), "the worker's end")
