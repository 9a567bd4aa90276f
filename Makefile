# Every target installs what it lacks, on Debian 12 or newer. See docs/development.md.

PYTHON ?= /usr/bin/python3
PREFIX ?= /usr/local
EBPFPROF_TOOLS ?= /opt/ebpfprof-test-tools

BIN := .venv/bin
CONFIG := $(PREFIX)/etc/ebpfprof.toml
UNIT := $(PREFIX)/lib/systemd/system/ebpfprof.service
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
RUNTIME_PACKAGES := python3-venv libbpf1
C_FILES = $(shell find $(wildcard bpf demo bench tests) -name '*.[ch]' -o -name '*.cc')

# Under sudo, root must leave no files of its own in the checkout.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo env PYTHONDONTWRITEBYTECODE=1 \
	PYTEST_ADDOPTS=-pno:cacheprovider HYPOTHESIS_STORAGE_DIRECTORY=$(EBPFPROF_TOOLS)/hypothesis)
# Tests and benchmarks expect plain root, not somebody's sudo.
AS_ROOT = $(SUDO) env -u SUDO_UID -u SUDO_GID -u SUDO_USER \
	PATH="$$PATH" CI="$$CI" EBPFPROF_KERNELS="$${EBPFPROF_KERNELS:-6.1}" EBPFPROF_TOOLS=$(EBPFPROF_TOOLS)

.PHONY: help demo install uninstall bpf test test-unit test-long test-kernels soak test-tools compiler fuzz lint format bench clean
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z-]*\):.*## /make \1\t/p' Makefile | expand -t 20

demo: bpf ## Profile a bundled program and serve the dashboard
	@$(SUDO) $(BIN)/ebpfprof demo $(ARGS)

install: ## Install the ebpfprof command (with sudo)
	@mkdir -p -m 755 $(PREFIX)/lib $(PREFIX)/bin && test -w $(PREFIX)/lib || \
		{ echo "$(PREFIX) is not writable. Run: sudo make install" >&2; exit 1; }
	@scripts/apt-install $(RUNTIME_PACKAGES)
	umask 022 && $(PYTHON) -m venv $(PREFIX)/lib/ebpfprof && \
		PYTHONDONTWRITEBYTECODE=1 $(PREFIX)/lib/ebpfprof/bin/python $(PIP_INSTALL) .
	ln -sf ../lib/ebpfprof/bin/ebpfprof $(PREFIX)/bin/ebpfprof
	install -D -m 644 -t $(PREFIX)/share/ebpfprof deploy/alerts.yml deploy/grafana.json
	test -e $(CONFIG) || install -D -m 644 deploy/ebpfprof.toml $(CONFIG)
	umask 022 && mkdir -p $(dir $(UNIT)) && \
		sed 's|/usr/local/|$(PREFIX)/|g' deploy/ebpfprof.service > $(UNIT)
	@echo "Installed. Try: sudo ebpfprof doctor"

uninstall: ## Remove it (with sudo); recordings and an edited configuration stay
	rm -rf $(PREFIX)/bin/ebpfprof $(PREFIX)/lib/ebpfprof $(PREFIX)/share/ebpfprof $(UNIT)
	rmdir $(dir $(UNIT)) $(PREFIX)/lib/systemd 2>/dev/null || true
	! cmp -s deploy/ebpfprof.toml $(CONFIG) || rm $(CONFIG)

bpf: .venv/.runtime ## Compile the BPF programs and the demo program
	@$(BIN)/python scripts/compile.py
	@$(if $(SUDO),$(BIN)/python -m compileall -q ebpfprof)

test: test-tools bpf ## Run the tests, as root; ARGS go to pytest
	@$(AS_ROOT) $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-unit: .venv/.dev ## Run the tests that need no root, BPF or compiler
	@$(BIN)/python -m pytest -n 2 --dist loadfile tests/unit tests/contract $(ARGS)

test-long: test-tools bpf ## Run the tests that are too slow for CI, but for those under QEMU
	@$(AS_ROOT) $(BIN)/python scripts/install_test_tools.py long
	@$(AS_ROOT) $(BIN)/python -m pytest -m long --ignore tests/vm $(ARGS)

test-kernels: test-tools bpf ## Test on Debian's 6.1 and 6.12 kernels under QEMU
	@$(AS_ROOT) $(BIN)/python -m tests.vm.kernels
	@$(AS_ROOT) EBPFPROF_KERNELS="6.1 6.12" $(BIN)/python -m pytest tests/vm -m '' \
		--ignore tests/vm/test_soak.py $(ARGS)

soak: test-tools bpf ## Attach, detach and kill -9 200 times under QEMU; takes half an hour
	@$(AS_ROOT) $(BIN)/python -m pytest tests/vm/test_soak.py -m long $(ARGS)

fuzz: test-tools ## Fuzz the parsers for ten minutes each; ARGS go to `python -m tests.fuzz`
	@$(BIN)/python $(PIP_INSTALL) --editable '.[fuzz]'
	@$(BIN)/python -m tests.fuzz $(ARGS)

test-tools: compiler .venv/.dev
	@$(AS_ROOT) $(BIN)/python scripts/install_test_tools.py

compiler:
	@scripts/apt-install clang libc6-dev

lint: compiler .venv/.dev node_modules/.package-lock.json ## Check style, types and the direction of imports
	@scripts/apt-install clang-format shellcheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@clang-format --dry-run -Werror $(C_FILES)
	npm run --silent check
	shellcheck .ci/run scripts/apt-install scripts/no-services/* tests/vm/init

format: .venv/.dev node_modules/.package-lock.json ## Format the Python, the C and the dashboard
	@scripts/apt-install clang-format
	$(BIN)/ruff format .
	@clang-format -i $(C_FILES)
	npm run --silent format

bench: test-tools bpf ## Run the benchmarks; ARGS go to `python -m bench`
	@scripts/apt-install apache2-utils bpfcc-tools heaptrack linux-perf
	@$(BIN)/python $(PIP_INSTALL) memray
	@$(AS_ROOT) $(BIN)/python -m bench $(ARGS)

clean: ## Remove what was built in the checkout
	rm -rf .venv ebpfprof/demo ebpfprof/capture/kernel/objects node_modules

node_modules/.package-lock.json: package-lock.json
	@command -v npm >/dev/null || scripts/apt-install npm
	npm ci --no-audit --no-fund --ignore-scripts

$(BIN)/pip:
	@scripts/apt-install $(RUNTIME_PACKAGES)
	$(PYTHON) -m venv .venv

# Without clang there is a compiler only while pip builds, so a change to the C installs again.
.venv/.runtime: pyproject.toml $(if $(shell command -v clang),,scripts/compile.py \
		$(shell find bpf demo -name '*.[ch]')) | $(BIN)/pip
	$(BIN)/python $(PIP_INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	@touch $@ .venv/.runtime
