"""Fills in the templates. The page's escape every value, and the plain-text ones none."""

from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup

from bisect_trt import text
from bisect_trt.report import wording

_TEMPLATES = Path(__file__).parent / "templates"


def render_text(template: str, **values: object) -> str:
    return _text_environment().get_template(f"{template}.jinja").render(values)


def render_html(template: str, **values: object) -> Markup:
    return Markup(_html_environment().get_template(template).render(values))


def compile_templates() -> None:
    for environment, extension in (_text_environment(), "jinja"), (_html_environment(), "html"):
        for template in environment.list_templates([extension]):
            environment.get_template(template)


@cache
def _text_environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


@cache
def _html_environment() -> jinja2.Environment:
    environment = _text_environment().overlay(
        autoescape=True, finalize=lambda value: text.printable(value) if type(value) is str else value
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(
        wording=wording, text=text, asset=lambda name: Markup((_TEMPLATES / name).read_text("utf-8"))
    )
    return environment
