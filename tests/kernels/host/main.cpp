// Calls the launcher that the macro LAUNCHER names. The compiler's -include option supplies its source file.
// Usage: PROGRAM SM_COUNT MAX_SHARED_BYTES MAX_CLUSTER_SIZE
//
// Standard input has three lists, each prefixed with its int64 length: the bytes of the packed arguments, the buffers
// (each a list of bytes), and the relocations (each a word index in the arguments and a buffer index). The buffers are
// written to standard output after the call.
#include <cstdio>

#include "cuda/platform.cuh"

namespace {

constexpr int kExitNotLaunched = 3;

int64_t read_int64() {
  int64_t number;
  if (std::fread(&number, sizeof number, 1, stdin) != 1) std::abort();
  return number;
}

std::vector<char> read_bytes() {
  std::vector<char> bytes(read_int64());
  if (!bytes.empty() && std::fread(bytes.data(), bytes.size(), 1, stdin) != 1) std::abort();
  return bytes;
}

}  // namespace

int main(int, char** argv) {
  host::device = {std::atoi(argv[1]), std::atoi(argv[2]), std::atoi(argv[3])};
  std::vector<char> packed = read_bytes();
  std::vector<std::vector<char>> buffers(read_int64());
  for (auto& buffer : buffers) buffer = read_bytes();
  for (int64_t pointer_count = read_int64(); pointer_count > 0; --pointer_count) {
    int64_t& offset = reinterpret_cast<int64_t*>(packed.data())[read_int64()];
    offset += reinterpret_cast<int64_t>(buffers[read_int64()].data());
  }

  if (const char* status = LAUNCHER(packed.data(), packed.size(), 0, nullptr)) {
    std::fputs(status, stderr);
    return kExitNotLaunched;
  }
  for (const auto& buffer : buffers) {
    if (!buffer.empty()) std::fwrite(buffer.data(), buffer.size(), 1, stdout);
  }
}
