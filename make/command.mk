# The parts of the llmx command that need more than the usual rules.

# `serve` needs libevent. Where it can be, that is linked statically, so that the programs start on a machine without it.
find_library = $(firstword $(filter /%,$(foreach e,a so,$(shell $(CXX) -print-file-name=lib$1.$e))))
ifeq ($(origin LIBEVENT),undefined)
  LIBEVENT := $(call find_library,event)
endif
SERVE := $(call objects,host,$(if $(LIBEVENT),tools/engine/serve/command.cpp $(wildcard llmc/serve/*.cpp),tools/engine/serve/left_out.cpp))
$(eval $(call stamp,libevent-choice,$(LIBEVENT)))
llmx-cpu llmx-cuda: $(SERVE) $(BUILD)/libevent-choice
llmx-cpu llmx-cuda: SERVICE_LIBS += $(LIBEVENT)

$(BUILD)/host/llmc/watch/page.o: llmc/watch/page.html llmc/watch/page.js

$(eval $(call stamp,archs-choice,$(ARCHS)))
$(BUILD)/host/tools/front/back_ends.o: $(BUILD)/archs-choice
$(BUILD)/host/tools/front/back_ends.o: FILE_FLAGS += '-DLLMX_ARCHS=$(ARCHS:%=%,)'
