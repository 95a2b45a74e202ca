"""A report as one HTML file, with its plots inside it. Needs matplotlib."""

from __future__ import annotations

import base64
import io

import jinja2
import matplotlib
from matplotlib.figure import Figure

from logprobe.scoring.reports.report import Plot, Report, printable

_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ report.title }}</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
h2 { font-size: 1.15rem; margin: 2rem 0 0.5rem; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: 0.25rem 1.25rem 0.25rem 0; }
td { border-top: 1px solid #ddd; white-space: pre-wrap; unicode-bidi: isolate; }
img { max-width: 100%; }
</style>
<h1>{{ report.title }}</h1>
{% for part in report.parts %}
{% if part is string %}
<p>{{ part }}</p>
{% else %}
{% if part.title %}<h2>{{ part.title }}</h2>{% endif %}
{% if part.lines is defined %}
<img alt="{{ part.y_label }} against {{ part.x_label }}" src="{{ image(part) }}">
{% else %}
<div><table>
<tr>{% for cell in part.header %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in part.rows %}
<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</table></div>
{% endif %}
{% endif %}
{% endfor %}
</html>
"""


def render(report: Report) -> str:
    page: jinja2.Template = jinja2.Template(
        _PAGE, autoescape=True, trim_blocks=True, finalize=printable
    )
    return page.render(report=report, image=_image)


def _image(plot: Plot) -> str:
    """As an image of its own, so that the ids within one plot cannot clash with another's."""
    # Text stays text: no "$" is read as mathematics, and the browser's fonts draw it.
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        drawn = [
            axes.stairs(ys, xs, fill=True) if plot.bars else axes.plot(xs, ys, marker=".")[0]
            for xs, ys in plot.lines.values()
        ]
        if plot.log_y:
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        if len(drawn) > 1:
            axes.legend(drawn, list(map(printable, plot.lines)), frameon=False)
        axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
