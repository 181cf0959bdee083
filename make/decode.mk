# The GPU decoding benchmarks. docs/gpu-decoding.md says how to run them.

$(BUILD)/bench/decode_speed: $(BUILD)/host/dev/bench/decode_speed.o $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))

$(BUILD)/$(CUDA)/dev/cuda/fused_decode.o: dev/cuda/fused_decode.cu $(BUILD)/cuda-flags
	@mkdir -p $(@D); echo 'nvcc  $(CUDA): $<'
	$(SHOW)$(NVCC) $(NVCC_FLAGS) $(call precision_flag,$(CUDA)) -MMD -MP -MF $(@:.o=.d) -c $< -o $@
$(BUILD)/bench/fused_decode: $(BUILD)/$(CUDA)/dev/cuda/fused_decode.o $(call engine,$(CUDA)) $(BUILD)/cuda-choice
	$(call link,$(CUDA_LIBS))

.PHONY: decode-benchmarks
decode-benchmarks: $(BUILD)/bench/decode_speed $(BUILD)/bench/fused_decode
