-- The lines of locks that keep their messages in order.
--
-- A waiter stands in the line of each such lock from the moment it joins until it starts, even while it
-- waits for something else. It has one rank in all of them (see lock_ranks.lua), so the best waiter of
-- all is first in each of its lines, and locks cannot deadlock.
local claims = require('claims')
local holders = require('holders')
local lines = require('lines')
local lock_ranks = require('lock_ranks')
local overrides = require('overrides')
local pools = require('pools')
local ranks = require('ranks')
local records = require('records')
local request = require('request')
local states = require('states')
local timers = require('timers')
local turns = require('turns')

local now = request.now
local lock_lines = {}

local function entry_of(waiter)
  return waiter.rank .. lines.WAITER .. waiter.id
end

local function rerank(waiter)
  local rank = ranks.of(ranks.band_in(waiter.rank), lock_ranks.due_turn(waiter), waiter.ticket)
  if rank == waiter.rank then return end
  local old_entry = entry_of(waiter)
  records.waiters.put(waiter).rank = rank
  for _, claim in ipairs(waiter.locks) do
    lines.add(claim.key, waiter.address, entry_of(waiter))
    lines.remove(claim.key, waiter.address, old_entry)
    if lines.heads(claim.key)[waiter.address] == entry_of(waiter) then lines.wake(claim.key) end
  end
end

-- For a waiter that joins.
function lock_lines.give_rank(waiter, needs)
  lock_ranks.give_rank(waiter, needs)
  for _, claim in ipairs(waiter.locks) do claim.closed_at = claim.limit == 0 and now or nil end
end

function lock_lines.enter(waiter)
  for _, claim in ipairs(waiter.locks) do
    lines.add(claim.key, waiter.address, entry_of(waiter))
    if waiter.seat then redis.call('ZADD', lock_ranks.seats_of(claim.key, waiter.address), '0', waiter.seat) end
  end
  if not waiter.seat then return end
  for _, claim in ipairs(waiter.locks) do
    -- A waiter that comes back takes the turn from the one that had followed it.
    local first = lock_ranks.first_seated(claim.key, waiter.address, waiter.seat, 2)
    if first[1] == waiter and first[2] then rerank(first[2]) end
  end
  rerank(waiter)
end

function lock_lines.leave(waiter)
  for _, claim in ipairs(waiter.locks) do
    lines.remove(claim.key, waiter.address, entry_of(waiter))
    if waiter.seat then redis.call('ZREM', lock_ranks.seats_of(claim.key, waiter.address), waiter.seat) end
  end
  if not waiter.seat then return end
  waiter.rank = ranks.of(ranks.band_in(waiter.rank), ranks.NO_TURN, waiter.ticket)
  for _, claim in ipairs(waiter.locks) do
    local successor = lock_ranks.first_seated(claim.key, waiter.address, waiter.seat, 1)[1]
    if successor then rerank(successor) end
  end
end

-- Whether the holders and the waiters together leave no room for a newcomer.
function lock_lines.is_full(claim)
  return holders.count(states.of(claim.key)) + lines.size(claim.key) >= overrides.limit(claim.key, claim.limit)
end

-- A lock may be for one holder to some messages, and for several to others. With turns, the two sorts are ranked
-- apart, so a waiter that is held up elsewhere may be waiting for the very message that it stands ahead of here.
function lock_lines.may_deadlock(key, waiter)
  if not waiter.locks or not turns.have_begun(key, ranks.band_in(waiter.rank)) then return false end
  for _, entry in pairs(lines.heads(key)) do
    local mark, id = lines.parse(entry)
    local first = mark == lines.WAITER and records.waiters.get(id)
    if first and first.at ~= key then return true end
  end
  return false
end

-- A review sees only a line's first waiter. If that one's limit is no longer 0, the others' may not be either.
function lock_lines.note_reopening(old_locks, needs)
  for _, old in ipairs(old_locks or {}) do
    for _, claim in ipairs(old.limit == 0 and needs.claims or {}) do
      if claim.key == old.key and claim.limit > 0 then
        local state = states.edit(claim.key)
        state.reopened, state.remembered = now, now + request.lease
      end
    end
  end
end

-- So each of them gets a try. It has no digest then, and the thread that takes it asks with its real limit.
local function follow_reopening(waiter, claim)
  if not claim.closed_at or (states.of(claim.key).reopened or 0) <= claim.closed_at then return end
  claim.limit, claim.closed_at = 1, nil
  records.waiters.put(waiter).digest = nil
end

-- The key of a lock that holds the waiter back. A timer is set for when that may change.
function lock_lines.obstacle(waiter)
  if waiter.seat then rerank(waiter) end
  for _, claim in ipairs(waiter.locks) do
    follow_reopening(waiter, claim)
    local at = pools.give_way_until(claim, waiter.address, waiter.rank) or claims.ready_at(claim)
    if at > now then
      timers.advance(waiter.address, timers.KEY .. claim.key, at)
      redis.call('ZADD', request.prefix .. 'reviews:' .. waiter.address, 'NX', now, timers.KEY .. claim.key)
      return claim.key
    end
  end
end

return lock_lines
