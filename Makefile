MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
WEFT := target/release/weft

.PHONY: build run test gpu-bundle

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

gpu-bundle: build
	@scripts/gpu-bundle.sh target/gpu-bundle
