# The test of what the CUDA back end says of its card. It takes the toolkit's headers, and mocks for its libraries.

$(BUILD)/host/dev/test/cuda/mock_nvml.o: FILE_FLAGS += -fPIC
$(BUILD)/tests/mock_nvml.so: $(BUILD)/host/dev/test/cuda/mock_nvml.o
	$(call link,-shared -Xlinker -soname=libnvidia-ml.so.1)

$(BUILD)/tests/card-info: $(call objects,cuda-BF16,dev/test/cuda/card_info_test.cpp llmc/cuda/card_info.cpp) \
        | $(BUILD)/tests/mock_nvml.so
	$(call link,$(TEST_LIBS))
HOST_TESTS += $(if $(NVCC),$(BUILD)/tests/card-info)
