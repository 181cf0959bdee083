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

# ---- The lab, dev/cpu. Its scalar loops get the optimizer that the shipped kernels get.

$(BUILD)/cpu/dev/cpu/variants.o: FILE_FLAGS += -O3
CPU_LAB_VARIANTS := $(BUILD)/cpu/dev/cpu/variants.o $(ISAS:%=$(BUILD)/cpu-%/dev/cpu/variants_simd.o)
CPU_LAB_HARNESS := $(call objects,host,dev/cpu/harness.cpp llmc/io/command_line.cpp) $(CPU_LAB_VARIANTS)
CPU_LAB_NORMS := $(addprefix $(BUILD)/cpu-lab/,layernorm_forward layernorm_backward rmsnorm_forward rmsnorm_backward \
    fused_residual_forward)
CPU_LAB := $(CPU_LAB_NORMS) $(BUILD)/cpu-lab/matmul_residual_norm

$(CPU_LAB): SERVICE_LIBS :=
$(CPU_LAB_NORMS): $(BUILD)/cpu-lab/%: $(BUILD)/host/dev/cpu/%.o $(BUILD)/host/dev/cpu/norm_races.o $(CPU_LAB_HARNESS) $(NORM_CPU)
	$(call link,$(OPENMP))
$(BUILD)/cpu-lab/matmul_residual_norm: $(BUILD)/host/dev/cpu/matmul_residual_norm.o $(CPU_LAB_HARNESS) $(backend_cpu)
	$(call link,$(CPU_LIBS))
$(BUILD)/cpu-lab/yardsticks.so: $(BUILD)/cpu/dev/cpu/yardsticks.o $(CPU_LAB_VARIANTS) $(NORM_CPU)
	$(call link_shared,$(OPENMP))

# Every variant gives right results.
.PHONY: check-cpu-lab
ci-checks: check-cpu-lab
check-cpu-lab: $(CPU_LAB) $(BUILD)/cpu-lab/yardsticks.so
	@for program in $(CPU_LAB); do $$program --shapes 300x250 --threads 2 --repeats 1 --cold-mb 1 > /dev/null || exit; done
