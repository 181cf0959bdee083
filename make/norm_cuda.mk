# The deep tests of the CUDA norm family: on a GPU, and on the stand-in at two warp widths under AddressSanitizer.

NORM_CUDA := dev/test/norm_cuda
NORM_SANITIZE := -fsanitize=address

# The checks do most of their work on the host, so they are optimised.
$(call host_rules,norm-checks,-O1)
$(call host_rules,norm-checks-asan,-O1 $(NORM_SANITIZE))

# The stand-in always takes the kernels' oldest path: no bf16 arithmetic. It does emulate clusters and copies ahead.
# Fibers share no stack that the sanitizer knows of, so it watches the heap alone: global and shared memory.
define norm_standin
$(call host_rules,norm-warp$1,$(STANDIN_FLAGS) -Og $(NORM_SANITIZE) --param asan-stack=0 -DLLMC_WARP_SIZE=$1)
$(BUILD)/tests/norm-standin-warp$1: $(BUILD)/norm-checks-asan/$(NORM_CUDA)/family_test.o \
        $(BUILD)/norm-warp$1/$(NORM_CUDA)/gpu.o $(BUILD)/standin-FP32/dev/test/standin/fibers.o
	$$(call link,$(NORM_SANITIZE) -lgtest_main -lgtest)
HOST_TESTS += $(BUILD)/tests/norm-standin-warp$1
endef
$(foreach w,32 64,$(eval $(call norm_standin,$w)))

# $(call norm_gpu,NAME,NVCC FLAGS)
define norm_gpu
$(BUILD)/$1/gpu.o: $(NORM_CUDA)/gpu.cu $(BUILD)/cuda-flags
	@mkdir -p $$(@D); echo 'nvcc  $1: $$<'
	$(SHOW)$(NVCC) $(NVCC_FLAGS) $2 -MMD -MP -MF $$(@:.o=.d) -c $$< -o $$@
$(BUILD)/tests/$1: $(BUILD)/norm-checks/$(NORM_CUDA)/family_test.o $(BUILD)/$1/gpu.o
	$$(call link,$(CUDA_LIBS) -lgtest_main -lgtest)
GPU_TESTS += $(BUILD)/tests/$1
endef
$(eval $(call norm_gpu,norm-cuda))
$(eval $(call norm_gpu,norm-cuda-fallback,-DLLMC_FORCE_FALLBACK))
