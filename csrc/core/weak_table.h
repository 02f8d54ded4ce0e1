// Finds objects by a text that they hold, for as long as something else keeps them.
#pragma once

#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace foreach {

// It must outlive its objects.
template <class T>
class WeakTable {
 public:
  std::shared_ptr<T> find(std::string_view text) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(text);
    return found == objects_.end() ? nullptr : found->second.lock();
  }

  // `text` lies in the object.
  std::shared_ptr<T> add(std::string_view text, std::unique_ptr<T> object) {
    std::shared_ptr<T> shared(object.release(), [this, text](T* dropped) {
      forget(text);
      delete dropped;
    });
    const std::lock_guard lock(mutex_);
    objects_.erase(text);  // another thread may be about to free one of the same text
    objects_.emplace(text, shared);
    return shared;
  }

  std::vector<std::shared_ptr<T>> all() {
    std::vector<std::shared_ptr<T>> found;
    const std::lock_guard lock(mutex_);
    found.reserve(objects_.size());
    for (const auto& [text, object] : objects_) {
      if (auto shared = object.lock()) found.push_back(std::move(shared));
    }
    return found;
  }

 private:
  void forget(std::string_view text) {
    const std::lock_guard lock(mutex_);
    const auto found = objects_.find(text);
    if (found != objects_.end() && found->second.expired()) objects_.erase(found);
  }

  std::mutex mutex_;
  std::unordered_map<std::string_view, std::weak_ptr<T>> objects_;
};

}  // namespace foreach
