"""Shape contracts for the attention backends of LLM serving engines."""

from shapecheck.core.contracts import contract_for
from shapecheck.core.errors import ContractError, ContractViolation, ContractWarning
from shapecheck.core.reading import capturing
from shapecheck.core.requiring import require
from shapecheck.core.rules import Rule
from shapecheck.runtime.decorator import contract
from shapecheck.runtime.guards import guard
from shapecheck.standins.installation import stand_ins

__all__ = [
    "ContractError",
    "ContractViolation",
    "ContractWarning",
    "Rule",
    "capturing",
    "contract",
    "contract_for",
    "guard",
    "require",
    "stand_ins",
]
