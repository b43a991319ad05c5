"""Write the API reference, and all that follows from the results: python -m experiments.manual"""

from experiments.manual import api, plots, readme
from experiments.manual.text import PAGES, filled_in

for page in PAGES:
    page.write_text(filled_in(page), encoding="utf-8")
api.PAGE.write_text(api.api_page(), encoding="utf-8")
readme.PAGE.write_text(readme.readme_page(), encoding="utf-8")
plots.draw_all(PAGES[0].parent / "images")
