-- Safety copies. With waiting="broker", the broker keeps a copy of each waiter, and some worker keeps that
-- copy unacknowledged. A copy is named by its waiter's origin.
--
-- The sorted set `spent` has the copies of waiters that have ended, each with the time when it may be forgotten.
local request = require('request')

local prefix = request.prefix
local copies = {SPENT = prefix .. 'spent'}

-- A copy that has not turned up after so long was flushed from its queue.
local REMEMBERED = 365 * 86400000
-- A copy comes back if the broker never got its acknowledgement. RabbitMQ can take two minutes to notice that a
-- connection is dead, which is four leases by default.
local MAY_RETURN_WITHIN = 5 * request.lease

-- The news goes to all workers if the copy has not reached one yet.
function copies.tell_keeper(news, origin, keeper)
  redis.pcall('PUBLISH', keeper and prefix .. 'worker:' .. keeper or prefix .. 'news', news .. ' ' .. origin)
end

function copies.spend(origin, keeper)
  redis.call('ZADD', copies.SPENT, request.now + REMEMBERED, origin)
  copies.tell_keeper('spent', origin, keeper)
end

-- It is remembered only briefly: its keeper may have discarded it already, and would not say so again.
function copies.restore_spent(origin)
  redis.call('ZADD', copies.SPENT, 'NX', request.now + MAY_RETURN_WITHIN, origin)
end

function copies.note_discarded(origin)
  redis.call('ZADD', copies.SPENT, request.now + MAY_RETURN_WITHIN, origin)
end

return copies
