// Each thread's temporary memory, which is retained between calls because page faults are slow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "cpu/tuning.h"

namespace torchext {

enum class WorkspaceKind {
  kTile,  // Private to the thread.
  kRow,   // Also used by the threads that share a split row.
};

// Aligned to a cache line. This invalidates an earlier result of the same kind.
void* get_thread_workspace(WorkspaceKind kind, size_t bytes);

// Frees this thread's large workspaces at the end of a task. A worker thread cannot defer that to a
// later call, because small calls never reach it.
struct WorkspaceScope {
  ~WorkspaceScope();
};

// Divides a buffer into aligned arrays. Without a buffer it only measures their size.
class BumpAllocator {
 public:
  explicit BumpAllocator(void* buffer = nullptr) : start_(reinterpret_cast<uintptr_t>(buffer)) {}

  // At least one vector of padding follows the array.
  template <class T>
  T* allocate(int64_t count) {
    const size_t bytes = (count * sizeof(T) + 2 * kCacheLineBytes - 1) & -kCacheLineBytes;
    return reinterpret_cast<T*>(start_ + std::exchange(used_bytes_, used_bytes_ + bytes));
  }

  size_t get_used_bytes() const { return used_bytes_; }

 private:
  uintptr_t start_;
  size_t used_bytes_ = 0;
};

// Returns Workspace(allocator, arguments...), with its arrays in this thread's workspace.
template <class Workspace, class... Arguments>
Workspace make_workspace(WorkspaceKind kind, const Arguments&... arguments) {
  BumpAllocator counter;
  Workspace(counter, arguments...);
  BumpAllocator allocator(get_thread_workspace(kind, counter.get_used_bytes()));
  return Workspace(allocator, arguments...);
}

}  // namespace torchext
