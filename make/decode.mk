# The benchmarks and test programs of GPU decoding. docs/gpu-decoding.md says how to run them.

$(BUILD)/bench/decode_speed: $(BUILD)/host/dev/bench/decode_speed.o $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))

$(BUILD)/$(CUDA)/dev/bench/fused_timeline.o: dev/bench/fused_timeline.cu $(BUILD)/cuda-flags
	@mkdir -p $(@D); echo 'nvcc  $(CUDA): $<'
	$(SHOW)$(NVCC) $(NVCC_FLAGS) $(call precision_flag,$(CUDA)) -MMD -MP -MF $(@:.o=.d) -c $< -o $@
$(BUILD)/bench/fused_timeline: $(BUILD)/$(CUDA)/dev/bench/fused_timeline.o $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))

.PHONY: decode-benchmarks
ci-checks: decode-benchmarks
decode-benchmarks: $(BUILD)/bench/decode_speed $(BUILD)/bench/fused_timeline

# What dev/test/python/test_gpu_decode.py runs. $(call decode_logits,BACK_END,PRECISION,LIBRARIES)
define decode_logits
$(BUILD)/tests/decode_logits-$1-$2: $(BUILD)/test-$2/dev/test/decode_logits.o $(call engine,$1-$2)
	$$(call link,$3)
endef
$(foreach p,BF16 FP32,$(eval $(call decode_logits,cuda,$p,$$(CUDA_LIBS))) $(eval $(call decode_logits,emulator,$p)))
tests: $(BUILD)/tests/decode_logits-emulator-BF16 $(BUILD)/tests/decode_logits-emulator-FP32
gpu-tests: $(BUILD)/tests/decode_logits-cuda-BF16 $(BUILD)/tests/decode_logits-cuda-FP32
