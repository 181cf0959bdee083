# The test programs that scripts/test.sh runs, and `ci-checks`: what CI checks besides.

.PHONY: ci-checks
ci-checks:

TEST_LIBS := -lgtest_main -lgtest

# The recipe of a C program that uses one of our libraries. $(call c_program,LIBRARY)
define c_program
@mkdir -p $(@D); echo 'cc    $<'
$(SHOW)$(CC) -std=c99 -pedantic $(WARNINGS) $(CXXFLAGS) $(LDFLAGS) -I. $< $1 -Wl,-rpath,'$$ORIGIN/../lib' -lm -o $@
endef

# Tests that only call the product are not optimised, and those that compute references are, a little.
$(eval $(call precompile,gtest,-O0 -DLLMC_PRECOMPILE_GTEST))
$(eval $(call precompile,O1,-O1))
$(call host_rules,test,-O0 -DLLMC_PRECOMPILE_GTEST,gtest)
$(call host_rules,test-shared,-O0 -fPIC)
TEST_SUPPORT := $(call objects,test,$(wildcard dev/test/support/*.cpp)) $(BUILD)/host/dev/reference/agreement.o

# Services and whole programs, on the CPU back end: one program for each of these folders of dev/test.
HOST_SUITES := base text train infer
define host_suite
$(BUILD)/tests/$1: $(call objects,test,$(wildcard dev/test/$1/*.cpp)) $(TEST_SUPPORT) $(call engine,cpu)
	$$(call link,$(CPU_LIBS) $(TEST_LIBS))
endef
$(foreach s,$(HOST_SUITES),$(eval $(call host_suite,$s)))

# The one op suite, linked with each back end. Its objects depend on floatX alone, so back ends share them.
$(foreach p,$(PRECISIONS),$(call host_rules,test-$p,-O1 $(call precision_flag,$p),O1))
define op_suite
$(BUILD)/tests/ops-$1: $(call objects,test-$2,$(wildcard dev/test/ops/*.cpp)) $(TEST_SUPPORT) $(call engine,$1)
	$$(call link,$3 $(TEST_LIBS))
endef
$(eval $(call op_suite,cpu,FP32,$$(CPU_LIBS)))
$(foreach p,$(PRECISIONS),$(eval $(call op_suite,cuda-$p,$p,$$(CUDA_LIBS))) $(eval $(call op_suite,emulator-$p,$p)))

# The op suite's attention reference is most of its running time on a GPU.
$(BUILD)/test-%/dev/test/ops/attention_reference.o: FILE_FLAGS += -ftree-vectorize

# GPU_TESTS run only where there is a GPU.
HOST_TESTS += $(addprefix $(BUILD)/tests/,$(HOST_SUITES) ops-cpu ops-emulator-BF16 ops-emulator-FP32)
GPU_TESTS += $(addprefix $(BUILD)/tests/,ops-cuda-BF16 ops-cuda-FP32)

# Of the FP16 suite, only PyTorch's gradients and the ops whose kernels differ from bf16's by more than the type.
FP16_OP_TESTS := harness attention_reference attention_test muon_test reference_test
$(BUILD)/tests/ops-emulator-FP16-part: $(call objects,test-FP16,$(FP16_OP_TESTS:%=dev/test/ops/%)) $(TEST_SUPPORT) \
        $(call engine,emulator-FP16)
	$(call link,$(TEST_LIBS))
tests: $(BUILD)/tests/ops-emulator-FP16-part

# ---- What dev/test/train runs besides the CPU programs

# The 16-bit CUDA trainers on the emulator, so that their checkpoints and ranks can be checked without a GPU.
EMULATOR_TRAINERS := $(addprefix $(BUILD)/tests/train_gpt2-emulator-,BF16 FP16)
$(EMULATOR_TRAINERS): $(BUILD)/tests/train_gpt2-%: $(TRAINER) $$(call engine,$$*)
	$(call link)

# The trainer of a build that found none of NCCL, MPI and oneDNN, on the CPU's ops.
$(BUILD)/tests/train_gpt2-alone: $(TRAINER) $(call objects,host,llmc/comm/without_nccl.cpp llmc/cpu/onednn.cpp) \
        $(filter-out %/onednn.o,$(call engine,cpu))
	$(call link,$(OPENMP))

# Fortified headers would define the same functions inline.
$(BUILD)/test-shared/dev/test/train/preload/failing_files.o: FILE_FLAGS += -U_FORTIFY_SOURCE
$(BUILD)/tests/failing_files.so: $(BUILD)/test-shared/dev/test/train/preload/failing_files.o
	$(call link,-shared)

$(BUILD)/tests/train: | $(EMULATOR_TRAINERS) $(addprefix $(BUILD)/tests/,train_gpt2-alone failing_files.so)

# ---- The reference test on the emulator, and its fixtures

# test_gpt2cu's kernels, run on the CPU: the only 16-bit training that a machine with no GPU can check.
EMULATOR_REFERENCE_TESTS := $(addprefix $(BUILD)/tests/test_gpt2-emulator-,BF16 FP16)
$(EMULATOR_REFERENCE_TESTS): $(BUILD)/tests/test_gpt2-%: $(REFERENCE_TEST) $$(call engine,$$*)
	$(call link)
HOST_TESTS += $(BUILD)/tests/test_gpt2-emulator-BF16

FIXTURES := dev/reference/fixtures
WRITE_FIXTURE := python3 -m dev.reference.write --device cpu --layers 2 --context 32 -b 2 -t 19 \
    --learning-rate 0.001 --weight-decay 0.5

.PHONY: fixtures
fixtures:
	$(WRITE_FIXTURE) --out $(FIXTURES)/gpt2 --channels 64 --heads 2 --vocab-size 99
	rm $(FIXTURES)/gpt2.bin
	$(WRITE_FIXTURE) --out $(FIXTURES)/llama --family llama --channels 48 --heads 3 --kv-heads 1 --head-size 32 \
	    --hidden 88 --vocab-size 66 --rope-factor 4

# ---- What dev/test/python/test_gpu_decode.py runs

# $(call decode_logits,BACK_END,PRECISION,LIBRARIES)
define decode_logits
$(BUILD)/tests/decode_logits-$1-$2: $(BUILD)/test-$2/dev/test/decode_logits.o $(call engine,$1-$2)
	$$(call link,$3)
endef
$(foreach p,$(PRECISIONS),$(eval $(call decode_logits,cuda,$p,$$(CUDA_LIBS))) $(eval $(call decode_logits,emulator,$p)))
tests: $(BUILD)/tests/decode_logits-emulator-BF16 $(BUILD)/tests/decode_logits-emulator-FP32
gpu-tests: $(BUILD)/tests/decode_logits-cuda-BF16 $(BUILD)/tests/decode_logits-cuda-FP32

# ---- What dev/test/python/test_chat_templates.py runs

$(BUILD)/tests/render_chat: $(BUILD)/test/dev/test/render_chat.o $(call engine,cpu)
	$(call link,$(CPU_LIBS))
tests: $(BUILD)/tests/render_chat

# ---- What dev/test/python/test_model_library.py runs

$(BUILD)/tests/model-library: dev/test/model_library.c bindings/c/llmx_model.h $(MODEL_LIBRARY_CPU)
	$(call c_program,$(MODEL_LIBRARY_CPU))
tests: $(BUILD)/tests/model-library python-model

# ---- What the CUDA back end says of its GPU. The test takes the toolkit's headers, and mocks for its libraries.

$(BUILD)/tests/mock_nvml.so: $(BUILD)/test-shared/dev/test/cuda/mock_nvml.o
	$(call link,-shared -Xlinker -soname=libnvidia-ml.so.1)

CARD_INFO_TESTS := $(BUILD)/tests/card-info $(BUILD)/tests/card-info-FP16
$(BUILD)/tests/card-info: $(BUILD)/cuda-BF16/llmc/cuda/card_info.o
$(BUILD)/tests/card-info-FP16: $(BUILD)/cuda-FP16/llmc/cuda/card_info.o
$(CARD_INFO_TESTS): $(BUILD)/cuda-BF16/dev/test/cuda/card_info_test.o | $(BUILD)/tests/mock_nvml.so
	$(call link,$(TEST_LIBS))
HOST_TESTS += $(if $(NVCC),$(CARD_INFO_TESTS))

# ---- Every launch of real-size models against each card's limits, in a dry run of the emulator

$(BUILD)/test/dev/test/launches/%.o: FILE_FLAGS += -Idev/test/emulator
define launch_limits
$(BUILD)/tests/launches-$1: $(call objects,test,$(wildcard dev/test/launches/*.cpp)) $(TEST_SUPPORT) $(call engine,emulator-$1)
	$$(call link,$(TEST_LIBS))
HOST_TESTS += $(BUILD)/tests/launches-$1
endef
$(foreach p,$(PRECISIONS),$(eval $(call launch_limits,$p)))

# ---- The CPU norms, and the C interface of their library

# AVX-512's 16 lanes, built from the baseline's registers so that any processor can test them.
$(call host_rules,cpu-lanes16,-O1 -DLLMC_ISA=portable -DLLMC_LANES=16)
NORM_CPU_LANES16 := $(filter-out $(BUILD)/cpu-portable/%,$(NORM_CPU)) $(call objects,cpu-lanes16,$(NORM_CPU_KERNELS))

$(call host_rules,test-norm,-O1)
NORM_CPU_TEST := $(call objects,test-norm,dev/test/norm/cpu_test.cpp)

$(BUILD)/tests/norm-cpu: $(NORM_CPU_TEST) $(NORM_CPU)
	$(call link,$(OPENMP) $(TEST_LIBS))
$(BUILD)/tests/norm-cpu-lanes16: $(NORM_CPU_TEST) $(NORM_CPU_LANES16)
	$(call link,$(OPENMP) $(TEST_LIBS))
HOST_TESTS += $(BUILD)/tests/norm-cpu $(BUILD)/tests/norm-cpu-lanes16

$(BUILD)/tests/norm-library: dev/test/norm/library_test.c bindings/c/llmx_norm.h $(LIBRARY_CPU)
	$(call c_program,$(LIBRARY_CPU))
HOST_TESTS += $(BUILD)/tests/norm-library
tests: python

# ---- The CUDA norms: on a GPU, and on the emulator at two warp widths under AddressSanitizer

NORM_CUDA := dev/test/norm_cuda
NORM_SANITIZE := -fsanitize=address

# The checks do most of their work on the host, so they are optimised.
$(call host_rules,norm-checks,-O1)
$(call host_rules,norm-checks-asan,-O1 $(NORM_SANITIZE) -DLLMC_TEST_ON_EMULATOR)

# The emulator always takes the kernels' oldest path: no bf16 arithmetic. It does emulate clusters and copies ahead.
# Fibers share no stack that the sanitizer knows of, so it watches the heap alone: global and shared memory.
define norm_emulator
$(call host_rules,norm-warp$1,$(EMULATOR_FLAGS) -Og $(NORM_SANITIZE) --param asan-stack=0 -DLLMC_WARP_SIZE=$1)
$(BUILD)/tests/norm-emulator-warp$1: $(BUILD)/norm-checks-asan/$(NORM_CUDA)/family_test.o \
        $(BUILD)/norm-warp$1/$(NORM_CUDA)/gpu.o $(BUILD)/emulator-FP32/dev/test/emulator/fibers.o
	$$(call link,$(NORM_SANITIZE) -lgtest_main -lgtest)
HOST_TESTS += $(BUILD)/tests/norm-emulator-warp$1
endef
$(foreach w,32 64,$(eval $(call norm_emulator,$w)))

# The launch plans, and the lab's harness and variants.
$(BUILD)/tests/norm-lab: $(call objects,norm-warp32,$(NORM_CUDA)/lab_test.cpp dev/cuda/norm/shipped.cu \
        dev/cuda/norm/entries.cu dev/cuda/harness/arrays.cu dev/cuda/harness/check.cpp) $(BUILD)/norm-checks/$(NORM_CUDA)/plan_test.o \
        $(BUILD)/emulator-FP32/dev/test/emulator/fibers.o
	$(call link,$(NORM_SANITIZE) -lgtest_main -lgtest)
HOST_TESTS += $(BUILD)/tests/norm-lab

# $(call norm_gpu,NAME,NVCC FLAGS)
define norm_gpu
$(BUILD)/$1/gpu.o: $(NORM_CUDA)/gpu.cu $(BUILD)/cuda-flags
	$$(call nvcc,$$(QUICK_NVCC_FLAGS) $2)
$(BUILD)/tests/$1: $(BUILD)/norm-checks/$(NORM_CUDA)/family_test.o $(BUILD)/$1/gpu.o
	$$(call link,$$(CUDA_LIBS) -lgtest_main -lgtest)
GPU_TESTS += $(BUILD)/tests/$1
endef
$(eval $(call norm_gpu,norm-cuda))
$(eval $(call norm_gpu,norm-cuda-fallback,-DLLMC_FORCE_FALLBACK))

# ---- Checks of what the compilers make. `make norm-toolkits THOROUGH=1` takes every architecture with every toolkit.

NORM_COMPILE_CHECKS := python3 $(NORM_CUDA)/compile_checks.py
.PHONY: norm-toolkits norm-machine-code t4-machine-code disassembler
ci-checks: norm-toolkits norm-machine-code t4-machine-code

t4-machine-code: disassembler
	@$(NORM_COMPILE_CHECKS) t4 $(NVCC)

disassembler:
	@$(NORM_COMPILE_CHECKS) fetch

norm-toolkits: disassembler
	@$(NORM_COMPILE_CHECKS) toolkits $(NVCC) $(if $(THOROUGH),--thorough,$(if $(filter 1,$(QUICK_NVCC)),--quick))

# This builds the whole lab, of which CI can run only the norms, in norm-lab.
norm-machine-code: $(BUILD)/library/cuda.o disassembler
	@$(NORM_COMPILE_CHECKS) family $<
	@$(MAKE) -s -C dev/cuda
	@$(NORM_COMPILE_CHECKS) lab dev/cuda

# ---- The fuzzer of the file readers: clang's libFuzzer, with the address and undefined-behaviour sanitizers

FUZZ_SANITIZE := -fsanitize=fuzzer,address,undefined,float-cast-overflow -fno-sanitize-recover=all
# CI's short run builds quickest at level 0. Long runs go faster at level 1.
FUZZ_O ?= 1

# These are instrumented. What else they call comes from the ordinary build.
FUZZ_READERS := $(addprefix llmc/io/,byte_input file json json_parse row_input signature text_input utf8_stream) \
    $(addprefix llmc/formats/,debug_state eval_file hf_config hf_weights llmc_header model_file native_model safetensors \
        shard state_file tensor_parts) \
    $(addprefix llmc/text/,added_tokens bpe char_class encoder nfc splitter tokenizer tokenizer_bin tokenizer_json_read \
        sentencepiece vocabulary) \
    $(addprefix llmc/text/,chat_template conversation reply_parser) $(basename $(wildcard llmc/text/jinja/*.cpp)) \
    llmc/data/hellaswag llmc/data/packed_rows llmc/formats/adapter_file \
    llmc/model/config llmc/model/config_fields llmc/store/manifest llmc/watch/history
FUZZER := $(BUILD)/fuzz-O$(FUZZ_O)/fuzz

FUZZ_FLAGS := -O$(FUZZ_O) -gline-tables-only -D_GLIBCXX_ASSERTIONS $(FUZZ_SANITIZE)
$(eval $(call precompile,fuzz-O$(FUZZ_O),$(FUZZ_FLAGS) -fpch-instantiate-templates))
$(call host_rules,fuzz-O$(FUZZ_O),$(FUZZ_FLAGS),fuzz-O$(FUZZ_O))
$(BUILD)/fuzz-%.o $(BUILD)/pch-fuzz-%.gch: private override CXX := clang++
$(BUILD)/fuzz-O$(FUZZ_O)/llmc/text/nfc.o: FILE_FLAGS += $(if $(UTF8PROC),-DLLMC_HAS_UTF8PROC)

$(FUZZER): private override CXX := clang++
$(FUZZER): $(call objects,fuzz-O$(FUZZ_O),$(FUZZ_READERS)) $(call objects,test,$(wildcard dev/test/fuzz/*.cpp)) \
        $(BUILD)/test/dev/test/support/files.o $(call engine,cpu)
	$(call link,$(FUZZ_SANITIZE) $(CPU_LIBS:-fopenmp=-fopenmp=libgomp))

.PHONY: fuzzer check-fuzz
fuzzer: $(FUZZER)
ci-checks: check-fuzz
check-fuzz: $(call engine,cpu) $(BUILD)/test/dev/test/support/files.o
	+@FUZZ_O=0 BUILD=$(BUILD) scripts/fuzz.sh --runs 3000

# ---- The lists

.PHONY: tests gpu-tests list-tests list-gpu-tests
tests: $$(HOST_TESTS) $(CPU_PROGRAMS)
gpu-tests: $$(GPU_TESTS) $(CUDA_PROGRAMS)
list-tests:
	@echo $(HOST_TESTS)
list-gpu-tests:
	@echo $(GPU_TESTS)

# The first release called the emulator the stand-in, and its names for these programs still work.
STANDIN_NAMES := $(addprefix $(BUILD)/tests/,$(foreach p,ops decode_logits,$p-standin-BF16 $p-standin-FP32) \
    test_gpt2-standin-BF16 train_gpt2-standin-BF16 norm-standin-warp32 norm-standin-warp64)
$(STANDIN_NAMES): $$(@D)/$$(subst standin,emulator,$$(@F))
	@ln -sf $(<F) $@
