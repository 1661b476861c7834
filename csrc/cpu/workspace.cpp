#include "cpu/workspace.h"

#include <atomic>
#include <memory>

#include "backend.h"
#include "core/huge_pages.h"
#include "core/scalar_math.h"
#include "cpu/tuning.h"

namespace torchext {
namespace {

std::atomic<int64_t> total_workspace_bytes = 0;

class Buffer {
 public:
  ~Buffer() { release(); }

  size_t get_bytes() const { return line_count_ * sizeof(CacheLine); }

  void* reserve(size_t bytes) {
    if (bytes <= get_bytes()) return lines_.get();
    release();
    const size_t line_count = ceil_div(bytes, sizeof(CacheLine));
    lines_.reset(new (std::nothrow) CacheLine[line_count]);
    if (!lines_) throw_out_of_memory();
    line_count_ = line_count;
    total_workspace_bytes += get_bytes();
    if (get_bytes() > kMaxRetainedWorkspaceBytes) request_huge_pages(lines_.get(), get_bytes());
    return lines_.get();
  }

  void release() {
    total_workspace_bytes -= get_bytes();
    lines_.reset();
    line_count_ = 0;
  }

 private:
  struct alignas(kCacheLineBytes) CacheLine {
    char bytes[kCacheLineBytes];
  };

  std::unique_ptr<CacheLine[]> lines_;
  size_t line_count_ = 0;
};

thread_local Buffer buffers[2];

}  // namespace

void* get_thread_workspace(WorkspaceKind kind, size_t bytes) {
  return buffers[int(kind)].reserve(bytes);
}

WorkspaceScope::~WorkspaceScope() {
  for (Buffer& buffer : buffers) {
    if (buffer.get_bytes() > kMaxRetainedWorkspaceBytes) buffer.release();
  }
}

}  // namespace torchext

// The workspace of all threads, which PyTorch's allocator does not see. Read through ctypes.
extern "C" __attribute__((visibility("default"))) int64_t torchext_get_workspace_bytes() {
  return torchext::total_workspace_bytes;
}

// For buffers that Python allocates. Called through ctypes.
extern "C" __attribute__((visibility("default"))) void torchext_request_huge_pages(void* data,
                                                                                   size_t bytes) {
  torchext::request_huge_pages(data, bytes);
}
