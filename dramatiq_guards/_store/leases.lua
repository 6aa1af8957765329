-- A lease is a running message's right to a lock, a probe or a waiter. Its fields are:
--   since    when it was granted
--   ends     when it lapses, unless its worker renews it
--   cap      the latest that it may end, if there is such a time
--   worker   the process that renews it
--   longest  when its message's time limit ends. A stalled worker keeps it until then
-- A holder's lease also has its `message` id and its `actor`, for operators.
local request = require('request')

local now = request.now
local leases = {}

function leases.new(since, time_limit, expire_after)
  local cap = expire_after and since + expire_after
  return {
    since = since,
    ends = math.min(now + request.lease, cap or request.NEVER),
    cap = cap,
    worker = request.worker,
    longest = since + time_limit,
  }
end

function leases.is_connected(worker)
  local counted = redis.pcall('PUBSUB', 'NUMSUB', request.prefix .. 'worker:' .. worker)
  return (counted[2] or 0) > 0
end

-- When the lease ends, as far as is known now.
function leases.end_of(lease)
  if lease.ends > now or not lease.worker then return lease.ends end
  local latest = math.min(lease.longest, lease.cap or request.NEVER)
  if latest <= now then return lease.ends end
  local RECHECK, HEAD_START = 1000, 1000
  -- A process that is connected but silent is stalled, as by a long C call. Its actors may still be running.
  local is_silent = redis.call('EXISTS', request.prefix .. 'beat:' .. lease.worker) == 0
  if is_silent and leases.is_connected(lease.worker) then return math.min(now + RECHECK, latest) end
  -- After an outage, running messages get a head start to renew their leases. An epoch begins when the store hears
  -- a heartbeat after a whole lease without one.
  local epoch = tonumber(redis.call('GET', request.line_prefix .. 'epoch')) or 0
  return math.abs(now - epoch) < HEAD_START and math.min(now + RECHECK, latest) or lease.ends
end

return leases
