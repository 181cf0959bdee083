# The deep tests of the CUDA norm family: on a GPU, and on the emulator at two warp widths under AddressSanitizer.

NORM_CUDA := dev/test/norm_cuda
NORM_SANITIZE := -fsanitize=address

# The checks do most of their work on the host, so they are optimised.
$(call host_rules,norm-checks,-O1)
$(call host_rules,norm-checks-asan,-O1 $(NORM_SANITIZE))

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
        dev/cuda/harness/arrays.cu dev/cuda/harness/check.cpp) $(BUILD)/norm-checks/$(NORM_CUDA)/plan_test.o \
        $(BUILD)/emulator-FP32/dev/test/emulator/fibers.o
	$(call link,$(NORM_SANITIZE) -lgtest_main -lgtest)
HOST_TESTS += $(BUILD)/tests/norm-lab

# $(call norm_gpu,NAME,NVCC FLAGS)
define norm_gpu
$(BUILD)/$1/gpu.o: $(NORM_CUDA)/gpu.cu $(BUILD)/cuda-flags
	@mkdir -p $$(@D); echo 'nvcc  $1: $$<'
	$(SHOW)$(NVCC) $(NVCC_FLAGS) $2 -MMD -MP -MF $$(@:.o=.d) -c $$< -o $$@
$(BUILD)/tests/$1: $(BUILD)/norm-checks/$(NORM_CUDA)/family_test.o $(BUILD)/$1/gpu.o
	$$(call link,$$(CUDA_LIBS) -lgtest_main -lgtest)
GPU_TESTS += $(BUILD)/tests/$1
endef
$(eval $(call norm_gpu,norm-cuda))
$(eval $(call norm_gpu,norm-cuda-fallback,-DLLMC_FORCE_FALLBACK))

# ---- Checks of what the compilers make. `make norm-toolkits THOROUGH=1` takes every architecture with every toolkit.

NORM_COMPILE_CHECKS := python3 $(NORM_CUDA)/compile_checks.py
.PHONY: norm-toolkits norm-machine-code
ci-checks: norm-toolkits norm-machine-code

norm-toolkits: | norm-machine-code # which fetches a tool that both use
	@$(NORM_COMPILE_CHECKS) toolkits $(NVCC) $(if $(THOROUGH),--thorough)

# This builds the whole lab, of which CI can run only the norms, in norm-lab.
norm-machine-code: $(BUILD)/norm-cuda/gpu.o
	@$(NORM_COMPILE_CHECKS) family $<
	@$(MAKE) -s -C dev/cuda
	@$(NORM_COMPILE_CHECKS) lab dev/cuda/layernorm_forward
