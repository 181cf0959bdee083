# The CPU norm family alone, which needs no oneDNN, and its tests.

NORM_CPU_COMMON := $(call objects,cpu,llmc/cpu/isa.cpp llmc/cpu/threads.cpp llmc/cpu/norm.cpp)
NORM_CPU_KERNELS := llmc/cpu/simd/norm_forward.cpp llmc/cpu/simd/norm_backward.cpp
NORM_CPU := $(NORM_CPU_COMMON) $(foreach i,$(ISAS),$(call objects,cpu-$i,$(NORM_CPU_KERNELS)))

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
