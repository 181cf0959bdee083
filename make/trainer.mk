# The BF16 CUDA trainer on the stand-in, so that dev/test/train can check its checkpoints without a GPU.

$(BUILD)/tests/train_gpt2-standin-BF16: $(TRAINER) $(call engine,standin-BF16)
	$(call link)

$(BUILD)/tests/train: | $(BUILD)/tests/train_gpt2-standin-BF16
