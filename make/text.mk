# utf8proc is optional: only tokenizers that normalise to NFC (Qwen2) need it. Where it can be, it is linked statically.
UTF8PROC := $(firstword $(filter /%,$(foreach e,a so,$(shell $(CXX) -print-file-name=libutf8proc.$e))))
SERVICE_LIBS += $(UTF8PROC)

$(eval $(call stamp,utf8proc-choice,$(UTF8PROC)))
$(BUILD)/host/llmc/text/nfc.o: $(BUILD)/utf8proc-choice
$(BUILD)/host/llmc/text/nfc.o: FILE_FLAGS += $(if $(UTF8PROC),-DLLMC_HAS_UTF8PROC)
