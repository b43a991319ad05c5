"""Write all that follows from the results: python -m experiments.manual"""

from experiments.manual import plots
from experiments.manual.text import PAGE, performance_page

PAGE.write_text(performance_page(), encoding="utf-8")
plots.draw_all(PAGE.parent / "images")
