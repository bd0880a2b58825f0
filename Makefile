PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# This release's generated code loads on protobuf 5.29 and later.
PROTOC := .venv/protoc
VLLM := .venv-vllm
# Those that torch 2.11, 2.13 and 2.14 bring. `make test` has the newest.
TRITONS := $(addprefix .venv/triton-,3.6.0 3.7.1 3.8.0)

.PHONY: gpu-check gpu-peers demo test test-bounds test-deploy test-released test-tritons test-vllm bench soak lint proto

demo: $(INSTALLED)
	$(BIN)/kvkeeper demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2

# The last release's programs and .proto files, read from git, against today's code.
test-released: $(INSTALLED)
	$(BIN)/pytest -n 2 tests/docs/released.py

test-vllm: $(VLLM)/installed
	. tests/vllm/env.sh && $(VLLM)/bin/pytest -n 2 --dist worksteal tests/vllm

# Compiled code does not check its indexes, so a wrong one could pass every other test.
test-bounds: $(INSTALLED)
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest -n 2 $(addprefix tests/,kernels/test_properties.py kernels/test_triton.py \
		server/test_bad_input.py client/test_recurrence.py proto/test_parser.py)

test-tritons: $(INSTALLED) $(TRITONS)
	for triton in $(TRITONS); do PYTHONPATH=$$triton $(BIN)/pytest -q tests/kernels/test_binaries.py || exit; done

# It takes the programs that .ci/run installs.
test-deploy: $(INSTALLED)
	PATH="$(CURDIR)/$(BIN):$(CURDIR)/.venv-deploy/bin:$$PATH" pytest -n 2 --dist loadfile tests/deploy

bench: $(INSTALLED) $(VLLM)/installed
	$(BIN)/python -m benchmarks
	. tests/vllm/env.sh && $(VLLM)/bin/python -m benchmarks.versus $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python -m tests.soak

# It installs nothing, and takes the Python that it finds. See docs/gpu.md.
gpu-check:
	PYTHONPATH=$(subst $() ,:,$(abspath proto common kernels server client cli)) $(PYTHON) -m benchmarks.gpu $(ARGS)

gpu-peers:
	$(PYTHON) -m benchmarks.gpu.vllm_source

lint: $(INSTALLED) $(PROTOC)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	@out=$$(mktemp -d) && $(call generate,$$out) && \
		diff -r -x '*.proto' -x __pycache__ -x __init__.py -x py.typed -x errors.py -x codec \
			$$out/kvkeeper/v1 proto/kvkeeper/v1 || { echo "Generated code is stale: run make proto"; exit 1; }

proto: $(PROTOC)
	$(call generate,proto)

generate = PYTHONPATH=$(PROTOC) $(BIN)/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --pyi_out=$(1) proto/kvkeeper/v1/*.proto && \
	PYTHONPATH=$(PROTOC) $(BIN)/python -m grpc_tools.protoc -Iproto \
	--grpc_python_out=$(1) proto/kvkeeper/v1/cache.proto proto/kvkeeper/v1/step.proto

$(INSTALLED): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[hf,dev]'
	touch $@

$(PROTOC): | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --target $@ grpcio-tools==1.71.0

.venv/triton-%: | $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ triton==$*

$(VLLM)/installed: pyproject.toml tests/vllm/setup.sh
	PYTHON=$(PYTHON) tests/vllm/setup.sh $(VLLM)
	touch $@
