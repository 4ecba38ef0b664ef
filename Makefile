# Everything is installed into .venv, at the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
NOTEBOOKS := $(sort $(wildcard notebooks/*.ipynb))
# Older Jupyter stacks for the tests, each laid over .venv so that torch is installed once.
STACKS := $(patsubst tests/jupyter/stacks/%.txt,$(VENV)/stacks/%/.done,\
	$(wildcard tests/jupyter/stacks/*.txt))

.PHONY: lab test test-frontends test-all test-gpu test-oldest test-newest notebooks lint docs images pins dev chromium

lab: $(VENV)/.lab
	$(BIN)/jupyter lab --LabApp.default_url=/lab/tree/notebooks/01-quickstart.ipynb \
		$(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

# In their own order, the browser's files follow each other and share one JupyterLab.
test: MARKS := not slow and not frontend
test-frontends: MARKS := frontend and not slow
test test-frontends test-all: dev chromium $(STACKS)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder \
		-m '$(MARKS)' $(ARGS)

# It fails without a GPU. ARGS="--device cpu" tries the command itself.
test-gpu: dev
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.gpu $(ARGS)

# The two ends of what pyproject.toml allows, each in an environment of its own. uv finds the
# Python, or fetches it. The extras' lower bounds count too; the test tools are the newest that fit.
UV ?= $(BIN)/uv
ENDS ?= .venv-ends
OLDEST ?= 3.10
NEWEST ?= 3.14

test-oldest: END := $(OLDEST)
test-oldest: BOUNDS := --constraint $(ENDS)/lowest.txt
test-oldest: $(ENDS)/lowest.txt
test-newest: END := $(NEWEST)
test-newest: BOUNDS := --upgrade
test-oldest test-newest: test-%: | $(UV)
	$(UV) venv --quiet --seed --allow-existing --python $(END) $(ENDS)/$*
	$(UV) pip install --quiet --python $(ENDS)/$* $(BOUNDS) --editable '.[dev]'
	PATH="$(abspath $(ENDS)/$*/bin):$$PATH" OMP_NUM_THREADS=1 python -m pytest -m 'not slow' $(ARGS)

$(ENDS)/lowest.txt: pyproject.toml | $(UV)
	$(UV) pip compile --quiet --python $(OLDEST) --resolution lowest-direct --no-deps --upgrade \
		$(addprefix --extra=,lab lightning transformers tensorboard mlflow wandb) --output-file $@ $<

$(BIN)/uv:
	$(MAKE) dev

# Runs each notebook headless and saves nothing. `make -j2 notebooks` runs two at a time.
notebooks: $(NOTEBOOKS:%=run/%)

run/%.ipynb: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/jupyter execute --timeout=600 $*.ipynb

lint: dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	npx tsc --checkJs

# The manual as a site, in build/site. A broken link or anchor fails it.
docs: dev
	$(BIN)/mkdocs build

images: dev chromium
	$(BIN)/python -m scripts.record_quickstart

# Rewrites constraints.txt from what is installed.
pins:
	{ echo "# The versions that the Makefile installs. \`make pins\` writes this file."; \
		$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//'; } > constraints.txt

dev: $(VENV)/.dev

chromium: dev
	@command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| $(BIN)/playwright install chromium \
		|| echo "No Chromium could be found or fetched, so the browser tests will not run."

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { echo \
		"The pinned versions need Python 3.11 or later: make PYTHON=python3.11." \
		"On 3.10, use: pip install '.[lab]'"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.lab $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --constraint constraints.txt --editable '.[$*]'
	touch $@

$(VENV)/stacks/%/.done: tests/jupyter/stacks/%.txt | $(BIN)/python
	rm -rf $(@D)
	$(INSTALL) --quiet --no-deps --target $(@D) --requirement $<
	touch $@

node_modules/.package-lock.json: package-lock.json
	npm ci --no-audit --no-fund
