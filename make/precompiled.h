// The headers that make/objects.mk precompiles. Parsing them is a third of the time that a usual file takes to compile.
// A source still includes what it uses, since not every build has these.
#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cinttypes>
#include <cmath>
#include <cstring>
#include <deque>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#ifdef LLMC_PRECOMPILE_GTEST
#include <gtest/gtest.h>

#include <fstream>
#include <random>
#endif
