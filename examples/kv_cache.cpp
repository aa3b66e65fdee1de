// A prefill process hands paged KV caches to a decode process, by puts into its pages.
//
//   kv_cache decode ADDRESS      and then      kv_cache prefill ADDRESS
//
// Prefill stalls halfway through request 1. Decode gives up on it, revokes its token, and gives the
// same pages to request 2. When prefill takes up request 1 again, none of its bytes can land.
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <new>
#include <span>
#include <string_view>
#include <vector>

#include <tensorwire/tensorwire.h>

namespace {

namespace tw = tensorwire;
using namespace std::chrono_literals;

constexpr std::size_t page_bytes = 64 << 10;
constexpr std::size_t pool_pages = 32;

// For each block of a request's cache, the page of decode's pool that holds it.
using PageTable = std::array<std::uint32_t, 8>;
constexpr std::size_t blocks = std::tuple_size_v<PageTable>;

void check(const tw::Status& status) {
  if (!status) {
    std::cerr << status.message() << '\n';
    std::exit(1);
  }
}

template <typename Value>
Value take(tw::Result<Value> result) {
  check(result.status());
  return *std::move(result);
}

// Stands in for the model: the keys and values of one block.
std::vector<std::byte> compute_block(std::size_t request, std::size_t block) {
  return std::vector<std::byte>(page_bytes, static_cast<std::byte>(request * blocks + block));
}

// Each request has a token of its own, so that one can be revoked while the others go on.
tw::ExposureToken send_request(const tw::Pipe& pipe, const tw::Region& pool,
                               const PageTable& pages) {
  const tw::ExposureToken token = take(pipe.expose(pool, {.writable = true}));
  const tw::Tensor table{.data = pages.data(), .length = sizeof(pages)};
  check(pipe.write({.metadata = token.bytes(), .tensors = {&table, 1}}));
  return token;
}

tw::Status await_notice(const tw::Pipe& pipe, tw::Deadline deadline = {}) {
  const auto notice = pipe.read_descriptor({.deadline = deadline});
  return notice ? pipe.read({}) : notice.status();
}

int decode(const char* address) {
  tw::Context context({.name = "decode"});
  const tw::Region pool = take(context.allocate(pool_pages * page_bytes));
  const tw::Listener listener = take(context.listen(address));
  std::cout << "listening on " << listener.address() << std::endl;
  const tw::Pipe pipe = take(listener.accept());
  const PageTable pages = {19, 3, 27, 8, 14, 30, 0, 22};

  const tw::ExposureToken first = send_request(pipe, pool, pages);
  check(await_notice(pipe));
  if (const tw::Status rest = await_notice(pipe, 100ms); rest.code() != tw::Code::timed_out) {
    check(rest);
  }
  check(pipe.revoke(first));  // From here on the pages are ours again, whatever prefill does.
  std::cout << "request 1: gave up halfway\n";

  const tw::ExposureToken second = send_request(pipe, pool, pages);
  check(await_notice(pipe));
  check(pipe.revoke(second));

  check(await_notice(pipe));  // Prefill has now tried the rest of request 1.
  for (std::size_t block = 0; block < blocks; ++block) {
    const std::span page(pool.data() + pages[block] * page_bytes, page_bytes);
    if (!std::ranges::equal(page, compute_block(2, block))) {
      std::cerr << "request 2: block " << block << " is wrong\n";
      return 1;
    }
  }
  std::cout << "request 2: all " << blocks << " pages are intact\n";
  check(pipe.close());
  return 0;
}

struct Request {
  std::size_t number = 0;
  tw::ExposureToken token{};
  PageTable pages{};
};

Request receive_request(const tw::Pipe& pipe, std::size_t number) {
  const tw::Descriptor descriptor = take(pipe.read_descriptor());
  Request request{.number = number, .token = take(tw::ExposureToken::parse(descriptor.metadata()))};
  const tw::Buffer table{.data = request.pages.data(), .length = sizeof(request.pages)};
  check(pipe.read({&table, 1}));
  return request;
}

// One put scatters the blocks. The notice behind it arrives after their bytes.
tw::Status send_blocks(const tw::Pipe& pipe, const Request& request, std::size_t first,
                       std::size_t end) {
  std::vector<std::vector<std::byte>> cache(blocks);
  std::vector<tw::PutPiece> pieces;
  for (std::size_t block = first; block < end; ++block) {
    cache[block] = compute_block(request.number, block);
    pieces.push_back({.offset = request.pages[block] * page_bytes,
                      .data = cache[block].data(),
                      .length = page_bytes});
  }
  tw::Status status = pipe.put(request.token, pieces);
  check(pipe.write({.metadata = status ? "ready" : "failed"}));
  return status;
}

int prefill(const char* address) {
  tw::Context context({.name = "prefill"});
  const tw::Pipe pipe = context.connect(address, {.deadline = 5s});

  const Request first = receive_request(pipe, 1);
  check(send_blocks(pipe, first, 0, blocks / 2));

  const Request second = receive_request(pipe, 2);
  check(send_blocks(pipe, second, 0, blocks));

  const tw::Status late = send_blocks(pipe, first, blocks / 2, blocks);
  std::cout << "the rest of request 1: " << tw::to_string(late.code()) << '\n';
  check(pipe.close());
  return late.code() == tw::Code::revoked ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view role = argc == 3 ? argv[1] : "";
  if (role != "decode" && role != "prefill") {
    if (argc == 3) {
      std::cerr << "kv_cache: unknown role '" << tw::escape(role) << "'\n";
    }
    std::cerr << "usage: kv_cache decode|prefill ADDRESS\n";
    return 2;
  }
  try {
    return role == "decode" ? decode(argv[2]) : prefill(argv[2]);
  } catch (const std::bad_alloc&) {
    std::cerr << "kv_cache: out of memory\n";
    return 1;
  }
}
