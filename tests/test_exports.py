import subprocess
import sys

import trainwidget as tw

# Each name is the first to be used, in a package that is loaded afresh.
EACH_FIRST = """
import importlib, sys
for name in importlib.import_module("trainwidget").__all__:
    for loaded in [module for module in sys.modules if module.startswith("trainwidget")]:
        del sys.modules[loaded]
    getattr(importlib.import_module("trainwidget"), name)
print(sorted({"matplotlib", "pandas", "ipywidgets", "IPython", "lightning"} & set(sys.modules)))
"""


def test_each_name_loads_by_itself_and_without_a_heavy_library():
    assert subprocess.check_output([sys.executable, "-c", EACH_FIRST], text=True) == "[]\n"


def test_the_lazy_names_are_the_exported_ones():
    lazy = {name for names in tw._HOMES.values() for name in names}
    assert lazy | {"export", "views"} == set(tw.__all__) == set(dir(tw))
