import csv
import io

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report_fixtures import ParsedHtml

from toughen.reports.tables import (
    _LATEX_ESCAPES,
    MeanStd,
    Table,
    render_csv,
    render_latex,
    render_markdown,
)

MARKUP_CHARACTERS = r"ab1 \`*_[]()<>|&~$#%{}^=+-@!,;'\""
markup_texts = st.text(MARKUP_CHARACTERS, min_size=1).map(lambda text: " ".join(text.split()))


def make_table(text):
    return Table("title", [{"name": text, "accuracy": MeanStd(1.5, 0.25)}])


@given(markup_texts)
def test_render_markdown_markup_in_cell_renders_literally(text):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    html = parser.render(render_markdown(make_table(text)))
    assert f"\n{text}\n1.50 ± 0.25\n" in ParsedHtml(html).text


@given(markup_texts)
def test_render_csv_markup_in_cell_is_no_formula(text):
    cell, *numbers = list(csv.reader(io.StringIO(render_csv(make_table(text)))))[1]
    assert cell in (text, f"'{text}") and cell[:1] not in set("=+-@")
    assert numbers == ["1.5", "0.25"]


@given(markup_texts)
def test_render_latex_markup_in_cell_is_escaped(text):
    cell = render_latex(make_table(text)).split("\\midrule\n")[1].split(" & 1.50")[0]
    for escape in sorted(set(_LATEX_ESCAPES.values()), key=len, reverse=True):
        cell = cell.replace(escape, "")
    assert not set(cell) & set("\\&%$#_{}~^<>|[")


def test_render_latex_greek_letters_become_commands():
    assert r"$\beta$ $\lambda$ $\omega$" in render_latex(make_table("β λ ω"))
