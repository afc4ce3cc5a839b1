MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
WEFT := target/release/weft

# Whose libraries `install`, `dist` and `images` take along: cpu or cuda. `images` takes both at once too.
DEVICE ?= $(if $(wildcard /dev/nvidiactl /dev/dxg),cuda,cpu)
PREFIX ?= $(HOME)/.local
REPOSITORY ?= localhost/weft
TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

.PHONY: build run test install uninstall dist images test-chart test-install test-smollm3 test-kubernetes gpu-bundle

build:
	@scripts/setup.sh build
	cargo build --release --locked --workspace

run: build
	$(WEFT) serve $(MODEL)

test:
	@scripts/setup.sh test
	cargo test --release --locked --workspace
	cargo build --release --locked --workspace
	.venv/bin/python -m pytest

# A shell may leave the ~ of PREFIX=~/folder as it is.
install uninstall: folder = $(DESTDIR)$(patsubst ~/%,$(HOME)/%,$(PREFIX))

install: build
	scripts/install.sh "$(folder)" "$(DEVICE)"

uninstall:
	cd "$(folder)" && rm -rf bin/weft lib/weft share/doc/weft share/bash-completion/completions/weft \
		share/zsh/site-functions/_weft share/fish/vendor_completions.d/weft.fish

dist: build
	@scripts/dist.sh target/dist "$(DEVICE)"

images: build
	scripts/images.sh "$(REPOSITORY)" "$(TAG)" $(DEVICE)

test-chart:
	@scripts/setup.sh test
	.venv/bin/python -m pytest tests/deployment/chart.py

test-install: build
	@scripts/setup.sh test
	.venv/bin/python -m pytest tests/deployment/installation.py

test-smollm3: build
	@scripts/setup.sh test
	.venv/bin/python -m pytest -rP -m smollm3

# In a new namespace of kubectl's current cluster. VALUES names a file of values that the cluster needs.
test-kubernetes: override DEVICE = cpu
# Nodes would keep an earlier image of the same tag.
test-kubernetes: TAG := test-$(shell date +%s)
test-kubernetes: images
	@scripts/setup.sh test
	REPOSITORY="$(REPOSITORY)" TAG="$(TAG)" .venv/bin/python -m pytest -x -rP tests/deployment/kubernetes.py

gpu-bundle: build
	@scripts/gpu-bundle.sh target/gpu-bundle
