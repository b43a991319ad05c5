"""`Config`, `Hyper` and a run's options: how a setting is declared, checked and named as code."""

from purejaxppo.config.config import (
    ACTIVATIONS,
    CONFIG_FIELDS,
    ENCODERS,
    HYPER_FIELDS,
    SETTINGS,
    Config,
    Hyper,
    Number,
    split_settings,
)
from purejaxppo.config.errors import (
    UsageError,
    blaming,
    refuse_unless_stored,
    reopening,
    require_extra,
    unknown_name,
)
from purejaxppo.config.options import ADJUSTABLE, OPTION_FIELDS, SEED, Options
from purejaxppo.config.paths import local_path
from purejaxppo.config.ranking import Ranking, read_ranking
from purejaxppo.config.references import check_options, is_reference, resolve
from purejaxppo.config.types import AxisName, PyTree
