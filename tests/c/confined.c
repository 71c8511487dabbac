/* Runs a program only if this process is as confined as the sandbox suite means it to be. */
#define _GNU_SOURCE
#include <linux/capability.h>
#include <net/if.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char *freedom(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct held[2];
    struct ifreq loopback = {.ifr_name = "lo"};
    if (getuid() != 65534)
        return "it is not nobody";
    if (syscall(SYS_capget, &header, held) != 0 || held[0].permitted || held[1].permitted)
        return "it has capabilities";
    if (getpid() != 1)
        return "it has no PID namespace of its own";
    if (access("/proc", F_OK) == 0 || access("/dev", F_OK) == 0 || access("/tmp", F_OK) == 0)
        return "it sees the host's files";
    if (ioctl(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), SIOCGIFFLAGS, &loopback) != 0 ||
        (loopback.ifr_flags & IFF_UP))
        return "it has a network";
    return NULL;
}

int main(int argc, char **argv)
{
    const char *why = argc < 2 ? "no program is named" : freedom();
    if (why) {
        fprintf(stderr, "not confined: %s\n", why);
        return 1;
    }
    execv(argv[1], argv + 1);
    perror(argv[1]);
    return 1;
}
