"""One HTML file that needs no network and runs no script."""

import jinja2

from loadtest.output import tables
from loadtest.output.plots import inline_svg
from loadtest.results import Results


def to_html(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("loadtest.output", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("report.html.jinja")
    return template.render(results=results, show=tables, plot=inline_svg)
