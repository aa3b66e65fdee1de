#include "channels/mapped/mapped.h"

#include <algorithm>
#include <cerrno>
#include <unordered_map>

#include "channels/copy_channel.h"
#include "channels/export_cache.h"
#include "transport/shared/local_peer.h"

namespace tensorwire::detail {
namespace {

/// Regions of one peer that are mapped at once. The sender has the least recently used one
/// unmapped.
constexpr std::size_t max_mappings = 256;

struct Offer {
  /// Names one passing of a region's descriptor.
  std::uint64_t label;
  std::uint64_t offset;
};

/// A control frame's argument is a label to unmap, or this.
constexpr std::uint64_t trial_label = 0;

/// A peer's region, counted against what all peers together may map into this process. A sparse
/// file costs its maker nothing.
class Import {
 public:
  explicit Import(Mapping mapping) : mapping_(std::move(mapping)) { total += cost(); }
  Import(Import&&) noexcept = default;
  Import& operator=(Import&&) = delete;
  ~Import() { total -= cost(); }

  static bool over_budget() noexcept { return total.load() > budget; }
  [[nodiscard]] const std::byte* data() const noexcept { return mapping_.data(); }
  [[nodiscard]] std::size_t size() const noexcept { return mapping_.size(); }

 private:
  /// An eighth of the address space. As each costs 1 GiB at least, also a quarter of the mappings
  /// that Linux allows by default.
  static constexpr std::uint64_t budget = std::uint64_t{16} << 40;
  static inline std::atomic<std::uint64_t> total = 0;

  [[nodiscard]] std::uint64_t cost() const noexcept {
    return size() == 0 ? 0 : std::max<std::uint64_t>(size(), std::uint64_t{1} << 30);
  }

  Mapping mapping_;
};

class Mapped final : public CopyChannel {
 public:
  explicit Mapped(PathHost& host) : CopyChannel(host), local_peer_(LocalPeer::of(host)) {}
  ~Mapped() override { local_peer_.set_handler(PathId::mapped, nullptr); }

  // The trial is a region of one page, which holds a token. Each end first says that it is ready
  // for descriptors, and on hearing so passes its own and tells the token.

  void start() override {
    local_peer_.set_handler(PathId::mapped,
                            [this](std::uint64_t label, const Fd& fd) { map(label, fd); });
    host().send(trial_label, {});
  }

  void on_control(std::uint64_t label, Bytes body) override {
    local_peer_.collect();
    if (label != trial_label) {
      mappings_.erase(label);
    } else if (++trial_steps_ == 1) {
      offer_trial();
    } else if (trial_steps_ == 2) {
      judge_trial(body);
    } else {
      host().fault().breach("it began the mapped trial twice");
    }
  }

  // The sender's side.

  [[nodiscard]] Fit fit(const Piece& source) const noexcept override {
    return source.region != nullptr && source.region->memory->shared.fd ? Fit::mapped : Fit::unable;
  }

  bool offer(Transfer& source, ByteBuffer& to) override {
    const RegionMemory& region = *source.region->memory;
    if (!labels_.contains(region.id)) {
      if ((labels_.size() >= max_mappings && !unmap(labels_.evict())) ||
          local_peer_.pass(PathId::mapped, last_label_ + 1, region.shared.fd) != 0) {
        return false;
      }
      labels_.add(region.id, ++last_label_);
    }
    to.put(Offer{labels_.use(region.id), static_cast<std::uint64_t>(source.data - region.data)});
    return true;
  }

  void release(Transfer& source) override { labels_.release(source.region->memory->id); }
  void forget(const RegionMemory& region) override { unmap(labels_.remove(region.id)); }

  // The receiver's side.

  [[nodiscard]] bool check(Bytes offer, std::uint64_t length) const noexcept override {
    ByteReader reader(offer);
    return reader.get<Offer>().offset <= ~length && reader.finished();
  }

 private:
  void offer_trial() {
    const Result<Token> token = make_token();
    const Result<SharedMemory> page =
        create_shared_memory("tensorwire-trial", sizeof(Token), PeerAccess::read);
    if (!token || !page) {
      return host().refuse((token ? page.status() : token.status()).message());
    }
    if (!page->fd) {
      return host().refuse("this kernel cannot share memory read-only; that takes Linux 5.1");
    }
    std::memcpy(page->mapping.data(), token->data(), sizeof(Token));
    if (const int number = local_peer_.pass(PathId::mapped, trial_label, page->fd)) {
      return host().refuse("cannot pass a descriptor: " + describe_errno(number));
    }
    host().send(trial_label, bytes_of(*token));
  }

  void judge_trial(Bytes token) {
    const auto page = mappings_.extract(trial_label);
    if (!page || !page.mapped()) {
      host().refuse(page ? page.mapped().status().message() : "no descriptor arrived");
    } else if (Bytes(page.mapped()->data(), page.mapped()->size()).text() != token.text()) {
      host().refuse("the memory that the peer passed is not shared with it");
    } else {
      host().accept();
    }
  }

  /// Has the peer unmap it, if there is one.
  bool unmap(std::optional<std::uint64_t> label) {
    if (label) {
      host().send(*label, {});
    }
    return label.has_value();
  }

  void map(std::uint64_t label, const Fd& fd) {
    // Descriptors overtake the frames that unmap their forerunners, so there is slack. Past it, a
    // region is not mapped, and its tensors come another way.
    if (mappings_.size() >= 4 * max_mappings) {
      return;
    }
    Result<Mapping> mapping =
        fd ? map_shared_memory(fd, PeerAccess::read)
           : Result<Mapping>(os_error(Code::unreachable, "cannot receive a descriptor", EMFILE));
    if (mapping.status().code() == Code::protocol_error) {
      host().fault().breach("{}", mapping.status().message());
    }
    if (mapping && Import::over_budget()) {
      mapping =
          error(Code::resource_exhausted, "this process has mapped too many of its peers' regions");
    }
    mappings_.emplace(label, mapping ? Result<Import>(Import(std::move(*mapping)))
                                     : Result<Import>(mapping.status()));
  }

  [[nodiscard]] NoticeBoard& board(bool connecting) const noexcept override {
    return local_peer_.board(connecting);
  }

  std::size_t copy(std::span<const Slice> slices, std::string& failure) override {
    std::size_t count = 0;
    auto found = mappings_.end();
    for (const Slice& slice : slices) {
      const auto offer = ByteReader(slice.offer).get<Offer>();
      if (found == mappings_.end() || found->first != offer.label) {
        if (!mappings_.contains(offer.label)) {
          local_peer_.collect();
        }
        found = mappings_.find(offer.label);
      }
      if (found == mappings_.end() || !found->second) {
        failure = found == mappings_.end() ? "the region's descriptor did not arrive"
                                           : found->second.status().message();
        break;
      }
      const Import& region = *found->second;
      if (offer.offset + slice.offset + slice.length > region.size()) {
        host().fault().breach("it offered a range outside its region of {} bytes", region.size());
        return 0;
      }
      copy_in_style(slice.passes_cache ? CopyStyle::streaming : CopyStyle::library, slice.to,
                    region.data() + offer.offset + slice.offset, slice.length);
      ++count;
    }
    finish_streaming();
    if (local_peer_.revoked()) {
      note_peer_ended();
      return 0;
    }
    return count;
  }

  LocalPeer& local_peer_;
  int trial_steps_ = 0;
  /// This end's regions that the peer has mapped.
  ExportCache<std::uint64_t> labels_;
  std::uint64_t last_label_ = trial_label;
  /// The peer's regions, by their labels.
  std::unordered_map<std::uint64_t, Result<Import>> mappings_;
};

}  // namespace

std::unique_ptr<PathInstance> make_mapped_channel(PathHost& host) {
  return make_path<Mapped>(host);
}

}  // namespace tensorwire::detail
