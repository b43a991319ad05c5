"""Settings: how each is declared, checked and named, and the errors for a user's mistakes."""

from purejaxppo.config.config import Config, Hyper, settings_of, split_settings
from purejaxppo.config.errors import UsageError, blaming, require_extra, unknown_name
from purejaxppo.config.options import ADJUSTABLE, OPTION_FIELDS, SEED, Options
from purejaxppo.config.parsers import ENCODERS
from purejaxppo.config.paths import local_path
from purejaxppo.config.ranking import Ranking, read_ranking
from purejaxppo.config.references import check_options, is_reference, resolve
from purejaxppo.config.shared import ACTIVATIONS, DISTRIBUTIONS, MEMORIES, SETTINGS, NetworkConfig
from purejaxppo.config.types import AxisName, Number, PyTree
