"""One description of a result, shown as text or as HTML."""

import abc
import dataclasses
import html
import linecache
import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxops.report._words import counted, shortened

_WIDTH = 96
_PASSAGES_SHOWN = 3

# Text inherits its colour and fills are translucent, so that both light and dark themes work.
_STYLE = """
.jaxops{font:14px/1.45 system-ui,sans-serif;max-width:64em}
.jaxops p{margin:.4em 0}
.jaxops .tag{color:#fff;background:#57606a;border-radius:4px;padding:.1em .55em;font-weight:600}
.jaxops .passed{background:#1a7f37}.jaxops .failed{background:#cf222e}
.jaxops .inconclusive{background:#9a6700}
.jaxops section{border-left:3px solid #8888;margin:.8em 0;padding-left:.8em}
.jaxops code{background:#8882;color:inherit;border-radius:3px;padding:0 .2em}
.jaxops pre{background:#8882;color:inherit;margin:.3em 0;padding:.35em .6em;overflow-x:auto}
.jaxops table{border-collapse:collapse;margin:.8em 0;font:12.5px ui-monospace,monospace;
display:block;overflow-x:auto;white-space:nowrap}
.jaxops td,.jaxops th{border-bottom:1px solid #8884;padding:.2em .7em;text-align:left}
.jaxops .aside{opacity:.75;font-size:13px}
"""


class Passage(NamedTuple):
    title: str
    source: str
    text: str


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows under headings. Views show the first `limit` rows, or all of them for None."""

    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]
    limit: int | None = 8

    def render(self, style: str) -> str:
        from tabulate import tabulate

        cells = [[_cell(value) for value in row] for row in self.rows[: self.limit]]
        return tabulate(cells, self.headers, tablefmt=style, disable_numparse=True)

    @property
    def omitted(self) -> list[str]:
        hidden = 0 if self.limit is None else len(self.rows) - self.limit
        return [f"... and {counted(hidden, 'more row')}"] if hidden > 0 else []


@dataclasses.dataclass(frozen=True)
class View:
    """A tag such as the verdict, a headline, then causes, tables and notes."""

    tag: str
    headline: str
    passages: Sequence[Passage] = ()
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        blocks = [_printable(f"{self.tag.upper()}: {self.headline}")]
        for title, source, text in self.passages[:_PASSAGES_SHOWN]:
            quote = [f"  > {_quoted(source)}"] if _quoted(source) else []
            heading = _printable(f"{title} at {shortened(source)}")
            blocks.append("\n".join([heading, *quote, _wrapped(text, "  ")]))
        blocks += self._omitted
        blocks += ["\n".join([t.render("simple"), *t.omitted]) for t in self.tables if t.rows]
        if self.notes:
            blocks.append("\n".join(_wrapped(note, "") for note in self.notes))
        return "\n\n".join(blocks)

    def html(self) -> str:
        def escape(text: str) -> str:
            return html.escape(_printable(text))

        def prose(text: str) -> str:
            return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))

        def asides(texts: Sequence[str]) -> list[str]:
            return [f'<p class="aside">{prose(text)}</p>' for text in texts]

        tag = f'<span class="tag {escape(self.tag)}">{escape(self.tag.upper())}</span>'
        parts = [f"<p>{tag} {prose(self.headline)}</p>"]
        for title, source, text in self.passages[:_PASSAGES_SHOWN]:
            quote = f"<pre>{escape(_quoted(source))}</pre>" if _quoted(source) else ""
            heading = f"<p><b>{escape(title)}</b> at {escape(shortened(source))}</p>"
            parts.append(f"<section>{heading}{quote}<p>{prose(text)}</p></section>")
        parts += asides(self._omitted)
        for table in self.tables:
            if table.rows:
                parts += [table.render("html"), *asides(table.omitted)]
        body = "\n".join(parts + asides(self.notes))
        # The two `ignore` classes keep MathJax from reading a dollar sign in a name as a formula.
        classes = "jaxops tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}"><style>{_STYLE}</style>\n{body}\n</div>'

    @property
    def _omitted(self) -> list[str]:
        hidden = len(self.passages) - _PASSAGES_SHOWN
        return [f"... and {hidden:,} more in `findings`"] if hidden > 0 else []


class Viewable(abc.ABC):
    """Prints as text in a terminal, and shows as HTML in a notebook."""

    @abc.abstractmethod
    def view(self) -> View: ...

    def __repr__(self) -> str:
        return self.view().text()

    def _repr_html_(self) -> str:
        return self.view().html()

    def to_html(self) -> str:
        """A self-contained page."""
        head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        return f"<!doctype html>\n{head}<title>jaxops report</title>\n{self._repr_html_()}"


def _printable(text: str) -> str:
    """Users' names and lines may hold control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _cell(value: Any) -> str:
    if isinstance(value, float | complex):
        return f"{value:.6g}"
    return "" if value is None else _printable(str(value))


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        _printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _quoted(source: str) -> str:
    path, _, line = source.rpartition(":")
    return _printable(linecache.getline(path, int(line)).strip()) if line.isdigit() else ""
