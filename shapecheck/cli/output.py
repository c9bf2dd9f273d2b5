"""How findings are shown."""

from typing import Any

import click

from shapecheck.core.base.findings import Finding

COLOURS = {"error": "red", "violation": "red", "warning": "yellow", "pass": "green"}


def finding_text(finding: Finding) -> str:
    return coloured(finding.level, str(finding))


def coloured(level: str, text: str) -> str:
    label, _, rest = text.partition("]: ")
    return click.style(f"{label}]", fg=COLOURS[level], bold=True) + f": {rest}"


def value_text(value: Any, in_full: bool = False) -> str:
    """A value of a case file."""
    most = 32 if in_full else 8
    if isinstance(value, list):
        return f"[{', '.join([*(value_text(item, in_full) for item in value[:most]), *['...'] * (len(value) > most)])}]"
    if not isinstance(value, dict):
        return repr(value)
    if "tensor" in value:
        more = [f" {key} {value_text(value[key], in_full)}" for key in ("values", "stride", "device") if key in value]
        return f"{value['dtype']}{value['tensor']}" + "".join(more if in_full else ())
    if "result_of" in value:
        return f"<the result of call {value['result_of'] + 1}>"
    return value.get("torch_dtype") or (value_text(value["tuple"], in_full) if "tuple" in value else "<an object>")


def finding_data(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "level": finding.level,
        "message": finding.message,
        "parameters": list(finding.parameters),
    }


fail_on = click.option(
    "--fail-on",
    type=click.Choice(["error", "warning"]),
    default="error",
    show_default=True,
    help="The least level of finding that makes the exit code 1.",
)
