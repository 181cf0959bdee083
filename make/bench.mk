# The benchmarks and the kernel labs. The CUDA lab has a Makefile of its own, in dev/cuda.

.PHONY: cpu-benchmarks decode-benchmarks check-cpu-lab

# ---- The CPU back end; docs/benchmarks.md says how to read the results

# oneDNN is the baseline of the GEMM benchmark.
CPU_BENCHMARKS := $(addprefix $(BUILD)/dev/cpu/,$(if $(ONEDNN),matmul) bandwidth)
$(CPU_BENCHMARKS): $(BUILD)/dev/cpu/%: $(BUILD)/cpu/dev/cpu/%.o $(backend_cpu)
	$(call link,$(CPU_LIBS))
cpu-benchmarks: $(CPU_BENCHMARKS)

# ---- The data loader; docs/benchmarks.md has the results

$(BUILD)/bench/loader_speed: $(BUILD)/host/dev/bench/loader_speed.o $(SERVICES)
	$(call link)
ci-checks: $(BUILD)/bench/loader_speed

# ---- profile_gpt2cu again, within the build folder, so that scripts/test_cards.sh can keep one for each card

$(BUILD)/bench/step_profile: $(BUILD)/host/tools/profile_main.o $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))

# ---- GPU decoding; docs/benchmarks.md says how to run them

$(BUILD)/bench/decode_speed: $(BUILD)/host/dev/bench/decode_speed.o $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))

# ---- Those with kernels of their own: the fused decoder's phases, and a training step beside another kernel

CUDA_BENCHMARKS := fused_timeline held_sms
$(CUDA_BENCHMARKS:%=$(BUILD)/$(CUDA)/dev/bench/%.o): $(BUILD)/$(CUDA)/%.o: %.cu $(BUILD)/cuda-flags
	$(call nvcc,$(QUICK_NVCC_FLAGS) $(call precision_flag,$(CUDA)))
$(CUDA_BENCHMARKS:%=$(BUILD)/bench/%): $(BUILD)/bench/%: $(BUILD)/$(CUDA)/dev/bench/%.o $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))

ci-checks: decode-benchmarks $(BUILD)/bench/held_sms
decode-benchmarks: $(BUILD)/bench/decode_speed $(BUILD)/bench/fused_timeline

# ---- The lab, dev/cpu. Its scalar loops get the optimizer that the shipped kernels get.

$(BUILD)/cpu/dev/cpu/variants.o: FILE_FLAGS += -O3
CPU_LAB_VARIANTS := $(BUILD)/cpu/dev/cpu/variants.o $(ISAS:%=$(BUILD)/cpu-%/dev/cpu/variants_simd.o)
CPU_LAB_HARNESS := $(call objects,host,dev/cpu/harness.cpp llmc/io/command_line.cpp) $(CPU_LAB_VARIANTS)
CPU_LAB_NORMS := $(addprefix $(BUILD)/cpu-lab/,layernorm_forward layernorm_backward rmsnorm_forward rmsnorm_backward \
    fused_residual_forward)
CPU_LAB := $(CPU_LAB_NORMS) $(BUILD)/cpu-lab/matmul_residual_norm

$(CPU_LAB): SERVICE_LIBS :=
$(CPU_LAB_NORMS): $(BUILD)/cpu-lab/%: $(BUILD)/host/dev/cpu/%.o $(BUILD)/host/dev/cpu/norm_benchmarks.o $(CPU_LAB_HARNESS) $(NORM_CPU)
	$(call link,$(OPENMP))
$(BUILD)/cpu-lab/matmul_residual_norm: $(BUILD)/host/dev/cpu/matmul_residual_norm.o $(CPU_LAB_HARNESS) $(backend_cpu)
	$(call link,$(CPU_LIBS))
$(BUILD)/cpu-lab/yardsticks.so: $(BUILD)/cpu/dev/cpu/yardsticks.o $(CPU_LAB_VARIANTS) $(NORM_CPU)
	$(call link_shared,$(OPENMP))

# Every variant gives right results, and a number with no kernel is an error.
ci-checks: check-cpu-lab
check-cpu-lab: $(CPU_LAB) $(BUILD)/cpu-lab/yardsticks.so
	@for program in $(CPU_LAB); do $$program --shapes 300x250 --threads 2 --repeats 1 --cold-mb 1 > /dev/null || exit; done
	@for program in $(CPU_LAB); do $$program 99 --shapes 8x8 --cold-mb 1 2>&1 | grep -q 'no variant 99' || exit; done
