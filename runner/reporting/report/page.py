"""Lays a document out as one HTML file that loads nothing."""

import base64
import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

import jinja2

from runner.reporting.estimate_table import PARTS
from runner.reporting.report import points
from runner.reporting.report.charts.marks import TEMPLATE
from runner.reporting.report.document import Chart, Report

ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("elements", "charts", "filter", "detail", "page")
"""They share one scope."""
_LIBRARY_PLACE = b"<the library>"


def page(document: Report, stamp: str) -> bytes:
    """`stamp` goes near the top, where it can be read without reading the file."""
    # Found, not imported: only its JavaScript is needed.
    plotly = Path(str(getattr(importlib.util.find_spec("plotly"), "origin", None))).parent
    # Its megabytes stay bytes: as text, each copy would take several times the room. A browser hashes it with no CR.
    library = (plotly / "package_data" / "plotly.min.js").read_bytes().replace(b"\r\n", b"\n")
    style, template = ((ASSETS / f"page.{end}").read_text(encoding="utf-8") for end in ("css", "html"))
    script = "".join((ASSETS / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    details, note = points.details(document)
    table = points.points_table(document.entries)
    data = {
        "template": TEMPLATE,
        "sections": [list(map(_chart, section.charts)) for section in document.sections],
        "charts": list(map(_chart, document.charts)),
        "columns": table.for_page() if details else [],
        "details": list(map(_detail, details)),
        "settings": points.settings(document.entries),
        "parts": PARTS,
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    text = environment.from_string(template).render(
        document=document,
        stamp=stamp,
        # Plotly styles its own elements, so styles cannot be held to hashes. They can load nothing.
        policy=f"default-src 'none'; script-src {_hash(library)} {_hash(script.encode())}; "
        "style-src 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'",
        table_note=" ".join([document.table_note, *table.notes, note]),
        # With no "<" in it, no name can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        library=_LIBRARY_PLACE.decode(),
        script=script,
        style=style,
    )
    before, _, after = text.encode(errors="backslashreplace").rpartition(_LIBRARY_PLACE)
    return b"".join((before, library, after))


def _detail(detail: points.Detail) -> dict[str, Any]:
    tables = [{"title": table.title, "columns": table.for_page(), "notes": table.notes} for table in detail.tables]
    return detail._asdict() | {"charts": list(map(_chart, detail.charts)), "tables": tables}


def _chart(chart: Chart) -> dict[str, Any]:
    return vars(chart) | {"kinds": [{"key": kind.key, "words": kind.words} for kind in chart.kinds]}


def _hash(script: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"
