# The libraries. An optional one is used if it is found, and a stamp rebuilds what depends on that choice.

SERVICE_LIBS := -lz -lzstd -ldl -lcurl -lcrypto

# The static library if there is one, so that the programs start on a machine without it. $(call find_library,NAME)
find_library = $(firstword $(filter /%,$(foreach e,a so,$(shell $(CXX) -print-file-name=lib$1.$e))))

# Says yes if a program that makes this call compiles and links. It is in C, as nccl.h takes a second in C++.
# $(call links,HEADER,CALL,FLAGS)
links = $(shell echo 'int main() { int n, m; return $2; }' | \
    $(CXX) $(CPPFLAGS) $(CXXFLAGS) -Wno-error -w -include $1 -x c - -x none $(LDFLAGS) $3 -o /dev/null 2>/dev/null && echo yes)
library_in = $(foreach d,$(wildcard $1/lib $1/lib64),-L$d -Wl,-rpath,$(abspath $d))

# ---- oneDNN, for the GEMMs of processors without AVX2

ifneq ($(NO_ONEDNN),1)
  ONEDNN := $(if $(call links,dnnl.h,!dnnl_version(),-ldnnl),-ldnnl)
endif
CPU_LIBS := $(ONEDNN) $(OPENMP)
$(eval $(call stamp,onednn-choice,$(ONEDNN)))
$(BUILD)/cpu/llmc/cpu/onednn.o: $(BUILD)/onednn-choice
$(BUILD)/cpu/llmc/cpu/onednn.o: FILE_FLAGS += $(if $(ONEDNN),-DLLMC_HAS_ONEDNN)

# ---- utf8proc, which only tokenizers that normalise to NFC (Qwen2) need

UTF8PROC := $(call find_library,utf8proc)
SERVICE_LIBS += $(UTF8PROC)
$(eval $(call stamp,utf8proc-choice,$(UTF8PROC)))
$(BUILD)/host/llmc/text/nfc.o: $(BUILD)/utf8proc-choice
$(BUILD)/host/llmc/text/nfc.o: FILE_FLAGS += $(if $(UTF8PROC),-DLLMC_HAS_UTF8PROC)

# ---- PCRE2, for the split patterns of tokenizers that have no scanner of ours

PCRE2 := $(call find_library,pcre2-8)
SERVICE_LIBS += $(PCRE2)
$(eval $(call stamp,pcre2-choice,$(PCRE2)))
$(BUILD)/host/llmc/text/split_regex.o: $(BUILD)/pcre2-choice
$(BUILD)/host/llmc/text/split_regex.o: FILE_FLAGS += $(if $(PCRE2),-DLLMC_HAS_PCRE2)

# ---- libarchive, for compressed files and archives. Its static library needs those of the formats that we turn on.

STATIC_LIBARCHIVE := $(foreach l,archive lzma bz2 nettle,$(call find_library,$l))
LIBARCHIVE := $(if $(call links,archive.h,archive_read_support_format_zip(0) + archive_read_support_filter_xz(0), \
    $(STATIC_LIBARCHIVE) -lz -lzstd),$(STATIC_LIBARCHIVE),-larchive)
SERVICE_LIBS := $(LIBARCHIVE) $(SERVICE_LIBS)

# ---- Apache Arrow, for Parquet, Arrow and CSV: the system's, or else what scripts/setup.sh took from pyarrow's wheel.
# Only llmx-arrow links it. The wheel's libraries go in a folder beside that program, here and wherever it is installed.

ifeq ($(origin ARROW_DIR),undefined)
  SYSTEM_ARROW := $(shell $(CXX) $(CPPFLAGS) -x c++ -E -include parquet/parquet_version.h /dev/null > /dev/null 2>&1 && echo yes)
  ARROW_DIR := $(if $(SYSTEM_ARROW),,$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/llmx/arrow)
endif
ARROW_FILES := $(if $(ARROW_DIR),$(abspath $(wildcard $(addprefix $(ARROW_DIR)/,libparquet.so.* libarrow.so.* *.txt))))
ARROW_LIBS := $(if $(SYSTEM_ARROW),-lparquet -larrow,$(filter-out %.txt,$(ARROW_FILES)))
ARROW_PROGRAM := $(if $(ARROW_LIBS),llmx-arrow)
ARROW_OBJECT := $(BUILD)/host/tools/arrow/main.o
$(eval $(call stamp,arrow-choice,$(ARROW_LIBS)))
$(ARROW_OBJECT): $(BUILD)/arrow-choice
$(ARROW_OBJECT): FILE_FLAGS += -std=c++20 -O1 $(ARROW_DIR:%=-isystem %/include)

# ---- libevent, for `llmx serve`

ifeq ($(origin LIBEVENT),undefined)
  LIBEVENT := $(call find_library,event)
endif
SERVE := $(call objects,host,$(if $(LIBEVENT),tools/engine/serve/command.cpp $(wildcard llmc/serve/*.cpp),tools/engine/serve/left_out.cpp))
$(BUILD)/host/llmc/serve/routes.o: llmc/serve/chat_page.html llmc/serve/chat_page.js
$(eval $(call stamp,libevent-choice,$(LIBEVENT)))
llmx-cpu llmx-cuda: $(SERVE) $(BUILD)/libevent-choice
llmx-cpu llmx-cuda: SERVICE_LIBS += $(LIBEVENT)

# ---- MPI and NCCL, for data-parallel training.
# An object named here takes the place of the one in the services that does without.

MPICC ?= mpicc
ifneq ($(NO_USE_MPI),1)
  MPI_FOUND := $(if $(OPENMPI_DIR),-I$(OPENMPI_DIR)/include $(call library_in,$(OPENMPI_DIR)) -lmpi,$(shell $(MPICC) -show 2>/dev/null))
  MPI_FLAGS := $(patsubst -I%,-isystem %,$(filter -I%,$(MPI_FOUND))) -DOMPI_SKIP_MPICXX -DMPICH_SKIP_MPICXX
  MPI_LIBS := $(filter -L% -l% -Wl%,$(MPI_FOUND))
  HAS_MPI := $(call links,mpi.h,MPI_Get_version(&n, &m),$(MPI_FLAGS) $(MPI_LIBS))
endif
ifneq ($(and $(NVCC),$(filter-out 1,$(or $(NO_MULTI_GPU),0))),)
  NCCL_FLAGS := $(NCCL_DIR:%=-isystem %/include) $(CUDA_INCLUDES)
  NCCL_LIBS := $(foreach d,$(NCCL_DIR),$(call library_in,$d)) -l:libnccl.so.2
  HAS_NCCL := $(call links,nccl.h,ncclGetVersion(&n) + !ncclGetLastError(0),$(NCCL_FLAGS) $(NCCL_LIBS) $(filter -L%,$(CUDA_LIBS)))
endif

$(BUILD)/host/llmc/comm/mpi_world.o: FILE_FLAGS += $(MPI_FLAGS)
$(BUILD)/host/llmc/comm/nccl.o: FILE_FLAGS += $(NCCL_FLAGS)
MPI_OBJECT := $(if $(HAS_MPI),$(BUILD)/host/llmc/comm/mpi_world.o)
NCCL_OBJECT := $(BUILD)/host/llmc/comm/$(if $(HAS_NCCL),nccl,without_nccl).o

$(BUILD)/mpi-choice: FORCE
	@mkdir -p $(@D); echo '$(HAS_MPI) $(MPI_LIBS)' | cmp -s - $@ || \
	    { echo 'MPI: $(if $(HAS_MPI),found,left out; ranks can still meet by tcp or fs)'; echo '$(HAS_MPI) $(MPI_LIBS)' > $@; }
$(BUILD)/nccl-choice: FORCE
	@mkdir -p $(@D); echo '$(HAS_NCCL) $(NCCL_LIBS)' | cmp -s - $@ || \
	    { echo 'NCCL: $(if $(HAS_NCCL),found,left out; this build trains on one GPU)'; echo '$(HAS_NCCL) $(NCCL_LIBS)' > $@; }

GPU_TRAINERS := train_gpt2cu train_gpt2fp32cu llmx-cuda
train_gpt2 llmx-cpu $(GPU_TRAINERS): $(MPI_OBJECT) $(BUILD)/mpi-choice
train_gpt2 llmx-cpu $(GPU_TRAINERS): private SERVICE_LIBS += $(if $(HAS_MPI),$(MPI_LIBS))
$(GPU_TRAINERS): $(NCCL_OBJECT) $(BUILD)/nccl-choice
$(GPU_TRAINERS): private SERVICE_LIBS += $(if $(HAS_NCCL),$(NCCL_LIBS))
