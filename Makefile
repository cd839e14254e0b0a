PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo lint test test-ui test-wheel

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,cluster]"
	touch $@

demo: install
	$(BIN)/pgmech train --seed 7
	$(BIN)/pgmech probe hessian seed-7 --epoch 150
	@echo "To browse the run and its retreats: $(BIN)/pgmech ui"

# mypy needs the package in its installed shape, with commands/ and probes/ inside it.
build/typed/pgmech: pgmech
	rm -rf $@ && mkdir -p $@
	cd $@ && ln -s ../../../pgmech/[!_]* ../../../pgmech/__init__.py \
		../../../commands ../../../probes ../../../mlruns_template .

lint: install build/typed/pgmech
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --package pgmech

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Uses the Chromium on PATH, or the one that PGMECH_CHROMIUM names.
test-ui: install
	$(BIN)/pytest -m browser

test-wheel: install
	$(BIN)/pytest -m packaging
