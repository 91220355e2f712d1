// A libfabric.so.1 with one provider, for tests. It is built against the real headers.
//
// It poses as cxi and aborts on anything that fi_cxi(7) or fi_mr(3) forbids. Progress is manual, on both ends. It
// delays and reorders every packet, reads a buffer only when its packet leaves, and often says -FI_EAGAIN.
// Packets travel over abstract Unix sockets.
//
// MOCK_PROVIDER=efa      Demands what EFA does instead: local registration, virtual addresses, its own keys.
//                        Its completion queue has no descriptor.
// MOCK_FAILS=register    Registers nothing for remote writes.
// MOCK_FAILS=write       Fails every write.
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <random>
#include <string>
#include <vector>

#define REQUIRE(condition, what) \
    ((condition) ? (void)0 : (fprintf(stderr, "mock libfabric: %s\n", what), abort()))

namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

constexpr size_t PIECE = 32 << 10;

bool has(const char* variable, const char* value) { return getenv(variable) && !strcmp(getenv(variable), value); }
bool is_efa() { return has("MOCK_PROVIDER", "efa"); }
int mr_mode() {
    return is_efa() ? FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY : FI_MR_ENDPOINT | FI_MR_ALLOCATED;
}

// A PROBE finds out whether the peer of an unanswered operation is still there.
enum Kind : uint32_t { MESSAGE, WRITE, READ, ANSWER, PROBE };

struct Header {
    Kind kind;
    int error;
    uint64_t sender, operation, key, address;
    size_t offset, len;  // Of this piece, in the operation's buffer.
};

struct Packet {
    Header header;
    uint64_t receiver;
    Clock::time_point due;
    const char* source;  // Read when the packet leaves.
    std::vector<char> bytes;
};

struct Operation {
    void* context;
    uint64_t flags, peer;
    char* buffer;
    size_t pieces;
    Clock::time_point next_probe;
};

struct Receive {
    void *buffer, *context;
    size_t len;
};

struct Domain;

struct Region {
    fid_mr mr;
    Domain* domain;
    char* start;
    size_t len;
    uint64_t access, key;
    bool is_bound, is_enabled;
};

// A domain has at most one of each other object, and holds the state of all.
struct Domain {
    fid_domain domain;
    fid_av av;
    fid_cq cq;
    fid_ep ep;
    int socket = -1, children = 0;
    bool has_av = false, has_cq = false, is_enabled = false, may_wait = false;
    uint64_t address = 0, last_operation = 0;
    std::mt19937_64 random{std::random_device()()};
    std::vector<uint64_t> peers;
    std::map<uint64_t, Region*> regions;
    std::map<uint64_t, Operation> operations;
    std::list<Packet> outgoing;
    std::deque<Receive> receives;
    std::deque<std::vector<char>> unexpected;
    std::deque<fi_cq_err_entry> completions;
};

Domain& domain_of(const void* object) { return *(Domain*)((const fid*)object)->context; }

socklen_t socket_address(uint64_t address, sockaddr_un& out) {
    out = {AF_UNIX, {}};
    return offsetof(sockaddr_un, sun_path) + 1 + snprintf(out.sun_path + 1, 64, "allfold-mock-libfabric-%lx", address);
}

// Writes take longest, so that a message which should have waited for one overtakes it.
void queue(Domain& d, uint64_t receiver, Header header, const char* source = nullptr, std::vector<char> bytes = {}) {
    header.sender = d.address;
    const auto delay = microseconds(d.random() % (header.kind == WRITE ? 1000 : 50));
    d.outgoing.push_back({header, receiver, Clock::now() + delay, source, std::move(bytes)});
}

void complete(Domain& d, void* context, size_t len, int error) {
    fi_cq_err_entry entry{};
    entry.op_context = context, entry.len = len, entry.err = error;
    d.completions.push_back(entry);
}

void finish_piece(Domain& d, uint64_t number, int error) {
    const auto found = d.operations.find(number);
    if (found == d.operations.end() || (!error && --found->second.pieces)) return;
    complete(d, found->second.context, 0, error);
    d.operations.erase(found);
}

void transmit(Domain& d) {
    const auto now = Clock::now();
    for (auto& [number, operation] : d.operations) {
        if (now < operation.next_probe) continue;
        operation.next_probe = now + microseconds(200000);
        queue(d, operation.peer, {PROBE, 0, 0, number});
    }
    std::vector<uint64_t> full;
    d.outgoing.remove_if([&](Packet& packet) {
        const Header& header = packet.header;
        const auto operation = header.kind == ANSWER ? d.operations.end() : d.operations.find(header.operation);
        if (header.kind != ANSWER && operation == d.operations.end()) return true;
        if (now < packet.due || std::count(full.begin(), full.end(), packet.receiver)) return false;
        iovec parts[] = {{&packet.header, sizeof header}, {packet.bytes.data(), packet.bytes.size()}};
        if (packet.source) parts[1] = {(void*)packet.source, header.len};
        sockaddr_un to;
        const msghdr message{&to, socket_address(packet.receiver, to), parts, 2};
        const bool sent = sendmsg(d.socket, &message, MSG_DONTWAIT) >= 0;
        if (!sent && errno == EAGAIN) return full.push_back(packet.receiver), header.kind == PROBE;
        REQUIRE(sent || errno != EFAULT, "a buffer was unmapped before its operation had completed");
        if (header.kind == ANSWER) return true;
        const bool is_done = header.kind == MESSAGE || (header.kind == WRITE && !(operation->second.flags & FI_DELIVERY_COMPLETE));
        if (!sent || is_done) finish_piece(d, header.operation, sent ? 0 : FI_EHOSTUNREACH);
        return true;
    });
}

// The bytes that a peer's read or write names, or null if it may not access them.
char* target_of(Domain& d, const Header& header) {
    const auto found = d.regions.find(header.key);
    if (found == d.regions.end()) return nullptr;
    const Region& region = *found->second;
    const uint64_t offset = header.address - (is_efa() ? uint64_t(region.start) : 0) + header.offset;
    const bool allowed = region.is_enabled && region.access & (header.kind == WRITE ? FI_REMOTE_WRITE : FI_REMOTE_READ);
    return allowed && offset <= region.len && header.len <= region.len - offset ? region.start + offset : nullptr;
}

void serve(Domain& d, Header header, const char* bytes, size_t len) {
    if (header.kind == MESSAGE) return (void)d.unexpected.emplace_back(bytes, bytes + len);
    if (header.kind == ANSWER) {
        const auto found = d.operations.find(header.operation);
        if (found == d.operations.end() || !(found->second.flags & (FI_READ | FI_DELIVERY_COMPLETE))) return;
        memcpy(found->second.buffer + header.offset, bytes, len);
        return finish_piece(d, header.operation, header.error);
    }
    if (header.kind == PROBE) return;
    char* const target = target_of(d, header);
    std::vector<char> answer;
    if (!target || (header.kind == WRITE && has("MOCK_FAILS", "write"))) header.error = FI_EIO;
    else if (header.kind == WRITE) memcpy(target, bytes, len);
    else answer.assign(target, target + header.len);
    header.kind = ANSWER;
    queue(d, header.sender, header, nullptr, std::move(answer));
}

void progress(Domain& d) {
    if (!d.is_enabled) return;
    struct { Header header; char bytes[PIECE]; } packet;
    for (ssize_t len; (len = recv(d.socket, &packet, sizeof packet, MSG_DONTWAIT)) > 0;) {
        serve(d, packet.header, packet.bytes, len - sizeof(Header));
    }
    for (; !d.unexpected.empty() && !d.receives.empty(); d.unexpected.pop_front(), d.receives.pop_front()) {
        const auto& [message, receive] = std::tie(d.unexpected.front(), d.receives.front());
        REQUIRE(message.size() <= receive.len, "a message is longer than the receive buffers");
        memcpy(receive.buffer, message.data(), message.size());
        complete(d, receive.context, message.size(), 0);
    }
    transmit(d);
}

// Checks the arguments that all operations have. It uses the context, as FI_CONTEXT2 allows.
void check_local(Domain& d, const void* buffer, size_t len, void* descriptor, uint64_t access, void* context) {
    REQUIRE(d.is_enabled, "the endpoint is not enabled");
    memset(context, 0xa5, sizeof(fi_context2));
    const Region* const region = (Region*)descriptor;
    REQUIRE(region || !is_efa(), "a local buffer has no descriptor");
    if (!region) return;
    REQUIRE(region->is_enabled && region->access & access, "a descriptor does not allow this operation");
    REQUIRE(buffer >= region->start && (char*)buffer + len <= region->start + region->len, "a buffer is outside its region");
}

ssize_t start(Domain& d, Header header, fi_addr_t peer, void* buffer, uint64_t flags, void* context) {
    REQUIRE(peer < d.peers.size(), "an address is not in the address vector");
    if (d.random() % 16 == 0) return -FI_EAGAIN;
    const size_t len = header.len, pieces = std::max<size_t>(1, (len + PIECE - 1) / PIECE);
    header.operation = ++d.last_operation;
    d.operations[header.operation] = {context, flags, d.peers[peer], (char*)buffer, pieces, Clock::now() + microseconds(200000)};
    for (size_t piece = 0; piece < pieces; piece++) {
        header.offset = piece * PIECE, header.len = std::min(PIECE, len - header.offset);
        queue(d, d.peers[peer], header, header.kind == READ ? nullptr : (char*)buffer + header.offset);
    }
    return 0;
}

ssize_t access_memory(fid_ep* ep, const fi_msg_rma* message, Kind kind, uint64_t flags) {
    const auto& [local, remote] = std::tie(*message->msg_iov, *message->rma_iov);
    REQUIRE(message->iov_count == 1 && message->rma_iov_count == 1 && local.iov_len == remote.len, "an RMA has several parts");
    const uint64_t access = kind == WRITE ? FI_WRITE : FI_READ;
    check_local(domain_of(ep), local.iov_base, local.iov_len, message->desc ? *message->desc : nullptr, access, message->context);
    const Header header{kind, 0, 0, 0, remote.key, remote.addr, 0, remote.len};
    return start(domain_of(ep), header, message->addr, local.iov_base, flags | access, message->context);
}

void enable(Region& region) {
    region.is_enabled = true, region.mr.key = region.key, region.mr.mem_desc = &region;
}

fi_ops region_fid_ops = {
    .size = sizeof(fi_ops),
    .close = [](fid* mr) {
        Region* const region = (Region*)mr;
        region->domain->regions.erase(region->key), delete region;
        return 0;
    },
    .bind = [](fid* mr, fid* ep, uint64_t) {
        Region& region = *(Region*)mr;
        REQUIRE(!region.is_enabled && !region.is_bound, "a region is bound twice, or after it was enabled");
        REQUIRE(ep == &region.domain->ep.fid && region.domain->is_enabled, "a region is bound to no enabled endpoint");
        return region.is_bound = true, 0;
    },
    .control = [](fid* mr, int command, void*) {
        REQUIRE(command == FI_ENABLE && ((Region*)mr)->is_bound, "a region is enabled before it is bound");
        return enable(*(Region*)mr), 0;
    },
};

fi_ops_mr mr_ops = {
    .size = sizeof(fi_ops_mr),
    .reg = [](fid* domain, const void* start, size_t len, uint64_t access, uint64_t offset, uint64_t key, uint64_t, fid_mr** out, void*) {
        Domain& d = domain_of(domain);
        const uintptr_t page = uintptr_t(start) / 4096 * 4096;
        REQUIRE(!offset && !msync((void*)page, uintptr_t(start) + len - page, MS_ASYNC), "a region is not allocated");
        if (is_efa()) key = d.random();
        else REQUIRE(key >> 32 == 0, "a key has more than 32 bits");
        if (d.regions.count(key)) return -FI_ENOKEY;
        if (access & FI_REMOTE_WRITE && has("MOCK_FAILS", "register")) return -FI_ENOMEM;
        Region* const region = new Region{{{FI_CLASS_MR, &d, &region_fid_ops}, nullptr, FI_KEY_NOTAVAIL}, &d, (char*)start, len, access, key};
        if (is_efa()) enable(*region);
        d.regions[key] = region, *out = &region->mr;
        return 0;
    },
};

// For the address vector, the completion queue and the endpoint.
fi_ops child_fid_ops = {
    .size = sizeof(fi_ops),
    .close = [](fid* object) {
        Domain& d = domain_of(object);
        if (object == &d.ep.fid) {
            for (const auto& [key, region] : d.regions) REQUIRE(!region->is_bound, "an endpoint is closed before its regions");
            d.is_enabled = d.has_av = d.has_cq = false;
            shutdown(d.socket, SHUT_RD);
        }
        REQUIRE(!d.has_av && !d.has_cq, "an object is closed while an endpoint is bound to it");
        return d.children--, 0;
    },
    .bind = [](fid* ep, fid* other, uint64_t flags) {
        Domain& d = domain_of(ep);
        REQUIRE(!d.is_enabled, "an endpoint is bound after it was enabled");
        d.has_av |= other == &d.av.fid;
        d.has_cq |= other == &d.cq.fid && flags == (FI_TRANSMIT | FI_RECV);
        return 0;
    },
    .control = [](fid* object, int command, void* argument) {
        Domain& d = domain_of(object);
        if (command == FI_GETWAIT) return d.may_wait ? (*(int*)argument = d.socket, 0) : -FI_ENODATA;
        REQUIRE(command == FI_ENABLE && d.has_av && d.has_cq, "an endpoint is enabled before it is bound");
        return d.is_enabled = true, 0;
    },
};

fi_ops_av av_ops = {
    .size = sizeof(fi_ops_av),
    .insert = [](fid_av* av, const void* address, size_t count, fi_addr_t* number, uint64_t, void*) {
        auto& peers = domain_of(av).peers;
        REQUIRE(count == 1, "several addresses are inserted at once");
        *number = peers.size();
        return memcpy(&peers.emplace_back(), address, 8), 1;
    },
};

fi_ops_cq cq_ops = {
    .size = sizeof(fi_ops_cq),
    .read = [](fid_cq* cq, void* entries, size_t room) -> ssize_t {
        auto& completions = domain_of(cq).completions;
        progress(domain_of(cq));
        size_t count = 0;
        for (; count < room && !completions.empty() && !completions.front().err; completions.pop_front()) {
            ((fi_cq_msg_entry*)entries)[count++] = {completions.front().op_context, 0, completions.front().len};
        }
        return count ? ssize_t(count) : completions.empty() ? -FI_EAGAIN : -FI_EAVAIL;
    },
    .readerr = [](fid_cq* cq, fi_cq_err_entry* entry, uint64_t) -> ssize_t {
        auto& completions = domain_of(cq).completions;
        if (completions.empty() || !completions.front().err) return -FI_EAGAIN;
        return *entry = completions.front(), completions.pop_front(), 1;
    },
};

fi_ops_cm cm_ops = {
    .size = sizeof(fi_ops_cm),
    .getname = [](fid* ep, void* address, size_t* len) {
        REQUIRE(domain_of(ep).is_enabled && *len >= 8, "an endpoint's name is read before it is enabled");
        return memcpy(address, &domain_of(ep).address, *len = 8), 0;
    },
};

fi_ops_msg message_ops = {
    .size = sizeof(fi_ops_msg),
    .recv = [](fid_ep* ep, void* buffer, size_t len, void* descriptor, fi_addr_t, void* context) -> ssize_t {
        check_local(domain_of(ep), buffer, len, descriptor, FI_RECV, context);
        return domain_of(ep).receives.push_back({buffer, context, len}), 0;
    },
    .send = [](fid_ep* ep, const void* buffer, size_t len, void* descriptor, fi_addr_t peer, void* context) {
        REQUIRE(len <= PIECE, "a message is longer than a packet");
        check_local(domain_of(ep), buffer, len, descriptor, FI_SEND, context);
        return start(domain_of(ep), {MESSAGE, 0, 0, 0, 0, 0, 0, len}, peer, (void*)buffer, FI_SEND, context);
    },
};

fi_ops_rma rma_ops = {
    .size = sizeof(fi_ops_rma),
    .readmsg = [](fid_ep* ep, const fi_msg_rma* message, uint64_t flags) { return access_memory(ep, message, READ, flags); },
    .writemsg = [](fid_ep* ep, const fi_msg_rma* message, uint64_t flags) { return access_memory(ep, message, WRITE, flags); },
};

fi_ops_domain domain_ops = {
    .size = sizeof(fi_ops_domain),
    .av_open = [](fid_domain* domain, fi_av_attr*, fid_av** out, void*) {
        Domain& d = domain_of(domain);
        d.av = {{FI_CLASS_AV, &d, &child_fid_ops}, &av_ops};
        return *out = &d.av, d.children++, 0;
    },
    .cq_open = [](fid_domain* domain, fi_cq_attr* attributes, fid_cq** out, void*) {
        Domain& d = domain_of(domain);
        REQUIRE(attributes->format == FI_CQ_FORMAT_MSG, "a completion queue has another format");
        if (attributes->wait_obj != FI_WAIT_NONE && is_efa()) return -FI_ENOSYS;
        d.cq = {{FI_CLASS_CQ, &d, &child_fid_ops}, &cq_ops}, d.may_wait = attributes->wait_obj == FI_WAIT_FD;
        return *out = &d.cq, d.children++, 0;
    },
    .endpoint = [](fid_domain* domain, fi_info*, fid_ep** out, void*) {
        Domain& d = domain_of(domain);
        d.ep = {{FI_CLASS_EP, &d, &child_fid_ops}, nullptr, &cm_ops, &message_ops, &rma_ops};
        return *out = &d.ep, d.children++, 0;
    },
};

fi_ops domain_fid_ops = {
    .size = sizeof(fi_ops),
    .close = [](fid* domain) {
        Domain& d = domain_of(domain);
        REQUIRE(!d.children && d.regions.empty(), "a domain is closed before its objects");
        return close(d.socket), delete &d, 0;
    },
};

fi_ops_fabric fabric_ops = {
    .size = sizeof(fi_ops_fabric),
    .domain = [](fid_fabric*, fi_info*, fid_domain** out, void*) {
        Domain& d = *new Domain{};
        d.domain = {{FI_CLASS_DOMAIN, &d, &domain_fid_ops}, &domain_ops, &mr_ops};
        d.address = d.random(), d.socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        sockaddr_un own;
        const socklen_t len = socket_address(d.address, own);
        return *out = &d.domain, bind(d.socket, (sockaddr*)&own, len) ? -errno : 0;
    },
    .trywait = [](fid_fabric*, fid** cq, int) {
        const Domain& d = domain_of(*cq);
        return d.outgoing.empty() && d.completions.empty() && d.unexpected.empty() ? 0 : -FI_EAGAIN;
    },
};

fi_ops fabric_fid_ops = {.size = sizeof(fi_ops), .close = [](fid*) { return 0; }};

struct Info {
    fi_info info;
    fi_ep_attr ep;
    fi_domain_attr domain;
    fi_fabric_attr fabric;
};

}  // namespace

uint32_t fi_version() { return FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION); }
const char* fi_strerror(int code) { return strerror(code); }
void fi_freeinfo(fi_info* info) { delete (Info*)info; }

fi_info* fi_dupinfo(const fi_info* original) {
    REQUIRE(!original, "only fi_allocinfo is supported");
    Info* const all = new Info{};
    all->info.ep_attr = &all->ep, all->info.domain_attr = &all->domain, all->info.fabric_attr = &all->fabric;
    return &all->info;
}

int fi_getinfo(uint32_t version, const char*, const char*, uint64_t, const fi_info* hints, fi_info** list) {
    REQUIRE(version <= fi_version() && !hints->ep_attr->auth_key, "the version is too new, or the launcher's key is overridden");
    const fi_domain_attr& wanted = *hints->domain_attr;
    const bool fits = hints->ep_attr->type == FI_EP_RDM && (wanted.mr_mode & mr_mode()) == mr_mode()
        && wanted.data_progress != FI_PROGRESS_AUTO && hints->mode & FI_CONTEXT2;
    if (!fits) return -FI_ENODATA;
    fi_info* const info = *list = fi_allocinfo();
    info->caps = hints->caps, info->mode = FI_CONTEXT2, info->domain_attr->mr_mode = mr_mode();
    info->fabric_attr->prov_name = (char*)(is_efa() ? "efa" : "cxi");
    info->domain_attr->name = (char*)(is_efa() ? "efa0-rdm" : "cxi0");
    return 0;
}

int fi_fabric(fi_fabric_attr*, fid_fabric** out, void*) {
    static fid_fabric fabric = {{FI_CLASS_FABRIC, nullptr, &fabric_fid_ops}, &fabric_ops};
    return *out = &fabric, 0;
}
