# What dev/test/train runs besides the CPU programs.

# The BF16 CUDA trainer on the emulator, so that its checkpoints and ranks can be checked without a GPU.
$(BUILD)/tests/train_gpt2-emulator-BF16: $(TRAINER) $(call engine,emulator-BF16)
	$(call link)

# What a build that found neither NCCL nor MPI does, on the CPU's ops.
$(BUILD)/tests/train_gpt2-alone: $(TRAINER) $(BUILD)/host/llmc/comm/without_nccl.o $(call engine,cpu)
	$(call link,$(CPU_LIBS))

# Fortified headers would define the same functions inline.
$(BUILD)/host/dev/test/train/preload/failing_files.o: FILE_FLAGS += -fPIC -U_FORTIFY_SOURCE
$(BUILD)/tests/failing_files.so: $(BUILD)/host/dev/test/train/preload/failing_files.o
	$(call link,-shared)

$(BUILD)/tests/train: | $(addprefix $(BUILD)/tests/,train_gpt2-emulator-BF16 train_gpt2-alone failing_files.so)
