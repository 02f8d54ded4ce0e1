// Loads the best kernel library that was built and that ATen allows on this machine.
#include "cpu/library.h"

#include <ATen/Version.h>
#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <memory>
#include <string>

namespace foreach {
namespace {

struct Loaded {
  std::string_view name;
  KernelLibrary library;
};

std::string own_folder() {
  Dl_info self;
  TORCH_CHECK(dladdr(reinterpret_cast<void*>(&own_folder), &self), "cannot locate torch_foreach");
  const std::string path = self.dli_fname;
  return path.substr(0, path.rfind('/') + 1);
}

std::unique_ptr<Loaded> load() {
  constexpr std::string_view kBestFirst[] = {"avx512", "avx2", "baseline"};
  const std::string capability = at::get_cpu_capability();
  std::string problem;
  for (int i = capability == "AVX512" ? 0 : capability == "AVX2" ? 1 : 2; i < 3; ++i) {
    const std::string path = library_path("kernels", kBestFirst[i]);
    void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (void* fill = handle ? dlsym(handle, "foreach_fill") : nullptr) {
      auto loaded = std::make_unique<Loaded>();
      loaded->name = kBestFirst[i];
      reinterpret_cast<void (*)(KernelLibrary*)>(fill)(&loaded->library);
      return loaded;
    }
    problem = dlerror();
  }
  TORCH_CHECK(false, "torch_foreach cannot load its kernels: ", problem);
}

const Loaded& loaded() {
  static const std::unique_ptr<Loaded> once = load();
  return *once;
}

}  // namespace

std::string library_path(std::string_view kind, std::string_view instruction_set) {
  return c10::str(own_folder(), "_", kind, "_", instruction_set, ".so");
}

const KernelLibrary& kernels() { return loaded().library; }
std::string_view instruction_set() { return loaded().name; }

}  // namespace foreach
