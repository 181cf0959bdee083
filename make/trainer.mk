# What dev/test/train runs besides the CPU programs.

# The BF16 CUDA trainer on the stand-in, so that its checkpoints and ranks can be checked without a GPU.
$(BUILD)/tests/train_gpt2-standin-BF16: $(TRAINER) $(call engine,standin-BF16)
	$(call link)

# Fortified headers would define the same functions inline.
$(BUILD)/host/dev/test/train/preload/failing_files.o: FILE_FLAGS += -fPIC -U_FORTIFY_SOURCE
$(BUILD)/tests/failing_files.so: $(BUILD)/host/dev/test/train/preload/failing_files.o
	$(call link,-shared)

$(BUILD)/tests/train: | $(BUILD)/tests/train_gpt2-standin-BF16 $(BUILD)/tests/failing_files.so
