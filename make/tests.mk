# The GoogleTest programs that scripts/test.sh runs.

TEST_LIBS := -lgtest_main -lgtest
TEST_SUPPORT := $(call objects,host,$(wildcard dev/test/support/*.cpp) dev/reference/agreement.cpp)
$(BUILD)/host/dev/test/%.o: FILE_FLAGS += -O0

# Services and whole programs, on the CPU back end: one program for each of these folders of dev/test.
HOST_SUITES := base text train infer
define host_suite
$(BUILD)/tests/$1: $(call objects,host,$(wildcard dev/test/$1/*.cpp)) $(TEST_SUPPORT) $(call engine,cpu)
	$$(call link,$(CPU_LIBS) $(TEST_LIBS))
endef
$(foreach s,$(HOST_SUITES),$(eval $(call host_suite,$s)))

# The one op suite, linked with each back end. Its objects depend on floatX alone, so back ends share them.
$(foreach p,BF16 FP32,$(call host_rules,test-$p,-O1 $(call precision_flag,$p)))
define op_suite
$(BUILD)/tests/ops-$1: $(call objects,test-$2,$(wildcard dev/test/ops/*.cpp)) $(TEST_SUPPORT) $(call engine,$1)
	$$(call link,$3 $(TEST_LIBS))
endef
$(eval $(call op_suite,cpu,FP32,$$(CPU_LIBS)))
$(foreach p,BF16 FP32,$(eval $(call op_suite,cuda-$p,$p,$$(CUDA_LIBS))) $(eval $(call op_suite,emulator-$p,$p)))

# Other make files add their programs to these two lists. GPU_TESTS run only where there is a GPU.
HOST_TESTS += $(addprefix $(BUILD)/tests/,$(HOST_SUITES) ops-cpu ops-emulator-BF16 ops-emulator-FP32)
GPU_TESTS += $(addprefix $(BUILD)/tests/,ops-cuda-BF16 ops-cuda-FP32)

.PHONY: tests gpu-tests list-tests list-gpu-tests
tests: $$(HOST_TESTS) $(CPU_PROGRAMS)
gpu-tests: $$(GPU_TESTS) $(CUDA_PROGRAMS)
list-tests:
	@echo $(HOST_TESTS)
list-gpu-tests:
	@echo $(GPU_TESTS)
